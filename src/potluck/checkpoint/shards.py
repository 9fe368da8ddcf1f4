"""Which files of a transformers folder hold its weights, and the tensors in them."""

from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from potluck.checkpoint.pickled import index_pickled
from potluck.checkpoint.safetensors import INDEX_FILE, SINGLE_FILE, index_file, read_json
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UsageError

_ENTRIES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")  # in transformers' order


def entry_among(files: Collection[str]) -> str | None:
    """The file that has the weights, or their index."""
    return next((name for name in _ENTRIES if name in files), None)


def files_behind(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    places = read_json(entry).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise UsageError(f"{entry} has no usable weight_map. Download the model again.")
    names = sorted(set(places.values()))
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts or any(mark in name for mark in "\\:\0"):
            raise UsageError(f"{entry} names the file {name!r}, which is outside its folder.")
    return names


def weight_files(folder: Path) -> list[str]:
    files = [path.name for path in folder.iterdir()]
    if not (entry := entry_among(files)):
        raise no_weights(str(folder), files)
    return files_behind(folder / entry)


def no_weights(model: str, files: Iterable[str]) -> UsageError:
    other = next((name for name in sorted(files) if name.endswith((".pth", ".h5", ".msgpack", ".onnx"))), None)
    hint = f"potluck cannot read {other}: use a safetensors copy of the model" if other else "Download the model again"
    return UsageError(f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE}. {hint}.")


def is_pickled(file: str) -> bool:
    return file.endswith(".bin")


def index_folder(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint in `folder`, by its name there."""
    from potluck.checkpoint.packed.index import unpack  # and with it numpy

    paths = [folder / name for name in weight_files(folder)]
    files = [index_pickled(path) if is_pickled(path.name) else index_file(path) for path in paths]
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return unpack({tensor.name: tensor for tensors in files for tensor in tensors}, config)
