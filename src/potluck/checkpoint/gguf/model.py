"""A GGUF model: its tensors where they lie, and its settings as a transformers folder in the cache."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from potluck.cache import DERIVED, cache_folder, digest, recall, store, write_whole
from potluck.checkpoint.gguf import vocabulary
from potluck.checkpoint.gguf.config import as_saved, config_of
from potluck.checkpoint.gguf.families import ARCHITECTURES
from potluck.checkpoint.gguf.header import Header, read_header
from potluck.checkpoint.gguf.names import GgufTensors, refusal
from potluck.checkpoint.recipes import as_floats
from potluck.checkpoint.templates import TEMPLATE_KEY, template_path
from potluck.checkpoint.tensors import Read, StoredTensor
from potluck.errors import PotluckError, UnsupportedError, UsageError, first_line

VERSION = 1
Open = Callable[[Path], tuple[int, Read]]  # a file's size, and how to read it
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def open_here(path: Path) -> tuple[int, Read]:
    def read(offset: int, size_bytes: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size_bytes)

    return path.stat().st_size, read


class GgufModel:
    def __init__(self, paths: Sequence[Path], open_file: Open = open_here) -> None:
        self.paths, self._open = paths, open_file
        headers = [self._header(path) for path in paths]
        fields, tensors = headers[0].fields, {one.name: one for header in headers for one in header.tensors}
        self._check_kind(headers)
        with self._explained():
            family, config = config_of(fields, tensors, self._values)
            self.tensors = GgufTensors(tensors, family, config, fields[f"{family.architecture}.block_count"])
            text = json.dumps(as_saved(family, config), indent=2)
            self.folder = cache_folder() / DERIVED / digest(repr((VERSION, headers[0].digest, text)))
            vocabulary.check(fields)
            self._write_settings(fields)
            self._write("config.json", text)

    def make_tokenizer(self) -> None:
        """Write tokenizer.json. This is done on demand, as it takes seconds and memory, and pool members need none."""
        key = f"checksum of the tokenizer in {self.folder.name}"
        if recall("starts", key) != digest(self._read("tokenizer.json")):
            with self._explained():
                text = vocabulary.tokenizer_of(self._header(self.paths[0]).fields).to_str()
            self._write("tokenizer.json", text)
            store("starts", key, digest(text))

    def _header(self, path: Path) -> Header:
        try:
            return read_header(path, *self._open(path))
        except OSError as error:
            count = len(self.paths)
            advice = f" The model is split into {count} files, which must all be there." if count > 1 else ""
            raise UsageError(f"cannot read {path}: {error.strerror}.{advice}") from error

    def _check_kind(self, headers: Sequence[Header]) -> None:
        fields, path = headers[0].fields, self.paths[0]
        for number, (header, own) in enumerate(zip(headers, self.paths, strict=True)):
            if (header.fields.get("split.no", 0), header.fields.get("split.count") or 1) != (number, len(headers)):
                raise UsageError(
                    f"{own} is one part of a split model, and its name does not say which. "
                    "Keep the parts together, named as they came, like model-00001-of-00003.gguf."
                )
        count = sum(len(header.tensors) for header in headers)
        if len(headers) > 1 and (stated := fields.get("split.tensors.count") or count) != count:
            raise UsageError(f"{path} and its other parts have {count} tensors of {stated}. Download them all again.")
        kind = fields.get("general.architecture")
        if (role := fields.get("general.type", "model")) != "model" or kind == "clip":
            what = "a LoRA adapter, which potluck reads in peft's format" if role == "adapter" else "no language model"
            raise UnsupportedError(f"{path} is {what}.")
        if not isinstance(kind, str) or kind not in ARCHITECTURES:
            raise UnsupportedError(
                f"{path} is of the {str(kind)[:40]} family. In GGUF, potluck reads {', '.join(ARCHITECTURES)}. "
                "Try the model's safetensors version."
            )

    def _values(self, tensor: StoredTensor) -> list[float]:
        if tensor.format.quantised or tensor.size_bytes > 1 << 16:
            raise ValueError(f"{tensor.name} is no list of factors")
        data = self._open(tensor.path)[1](tensor.offset, tensor.size_bytes)
        return as_floats(np.frombuffer(data, np.uint8), tensor.format.name).tolist()

    def _write_settings(self, fields: vocabulary.Fields) -> None:
        if fields.get("tokenizer.ggml.suppress_tokens"):
            warnings.warn(f"{self.paths[0]} lists tokens to suppress, and potluck may choose them.", stacklevel=1)
        named, ends = vocabulary.special_tokens(fields)
        for key, template in fields.items():
            if f"{key}.".startswith(f"{TEMPLATE_KEY}.") and isinstance(template, str):
                self._write(template_path(key[len(TEMPLATE_KEY) + 1 :] or "default"), template)
        settings = named | {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
        self._write("tokenizer_config.json", json.dumps(settings, indent=2))
        sampling = {name: fields.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        sampling = {name: round(value, 6) for name, value in sampling.items() if value is not None}
        generation = sampling | {"do_sample": bool(sampling), "eos_token_id": ends or None}
        self._write("generation_config.json", json.dumps(generation, indent=2))

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_bytes().decode(errors="replace") if path.is_file() else ""

    def _write(self, name: str, text: str) -> None:
        """Only if the file is missing or damaged."""
        try:
            if self._read(name) != text:
                write_whole(self.folder / name, text)
        except OSError as error:
            raise PotluckError(
                f"cannot write to {self.folder.parent}: {error.strerror}. Set POTLUCK_CACHE to another folder."
            ) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        path = self.paths[0]
        try:
            yield
        except PotluckError:
            raise
        except NotImplementedError as error:
            raise refusal(path, first_line(error)) from error
        except KeyError as error:
            raise UsageError(f"{path} lacks {first_line(error)}, which a model has. Download it again.") from error
        except Exception as error:  # any setting may be of any type, and `tokenizers` raises bare exceptions
            raise UsageError(f"{path} has settings that make no sense ({first_line(error)}).") from error
