"""A quantised copy of a model's matrices, made once in the cache.

An entry is a folder with `weights.bin`, the matrices in a fixed order, and `manifest.json`, which has a checksum for
each one that is finished. The checksums are verified whenever the file is not as the manifest last saw it. That one
rule resumes an interrupted run and mends a damaged file.
"""

import contextlib
import errno
import json
import shutil
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import torch

from potluck.backends.generic.quantise import quantise
from potluck.cache import MANIFEST, QUANTISED, cache_folder, digest, file_stamp, write_whole
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import PotluckError
from potluck.formats import Format
from potluck.memory.buffers import ALIGNMENT
from potluck.memory.disk_file import DiskFile
from potluck.model.values import stored_rows
from potluck.model.weight_map import Source, Sources
from potluck.model.weights import floating_parts
from potluck.progress import Progress
from potluck.units import MIB, format_size, round_up

VERSION = 1
_PIECE_BYTES = MIB
_COMMIT_BYTES = 64 * MIB


def quantised_sources(
    sources: Sources, formats: Mapping[str, Format], model: str, label: str, progress: Progress, origin: str = ""
) -> dict[str, Source]:
    """`sources`, with those named in `formats` replaced by their copies.

    `origin` names the originals' contents, for those that have been verified in files that may still grow.
    """
    originals = {part: formats[name] for name in sorted(formats) for part in floating_parts(sources[name])}
    if not originals:
        return dict(sources)
    files = [] if origin else sorted({part.path.resolve() for part in originals})
    folder = cache_folder() / QUANTISED / f"{label}-{digest(origin or repr(files))}"
    copies, offset = {}, 0
    for part, format in originals.items():
        copies[part] = replace(part, format=format, path=folder / "weights.bin", offset=offset, recipe=None)
        offset = round_up(offset + copies[part].size_bytes, ALIGNMENT)
    recipe = [(part.name, part.shape, part.offset, format.name) for part, format in originals.items()]
    source_digest = digest(repr((recipe, [file_stamp(file) for file in files])))
    identity = {"version": VERSION, "model": model, "quant": label, "source": source_digest}
    task = f"Making an {label} copy of {model}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        progress(task, 0, 0)
        with filelock.FileLock(folder / "lock"):
            for done in _complete(folder, identity, copies):
                progress(task, done, offset)
    except OSError as error:
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        raise PotluckError(
            f"cannot write the {format_size(offset)} {label} copy of {model} to {folder.parent}: {cause}. "
            "Free some space, or set POTLUCK_CACHE to a folder on another disk."
        ) from error
    finally:
        progress(task, 1, 1)
    copied = {
        name: replace(sources[name], parts=tuple(copies[part] for part in sources[name].parts)) for name in formats
    }
    return {**sources, **copied}


def _complete(folder: Path, identity: dict[str, Any], copies: Mapping[StoredTensor, StoredTensor]) -> Iterator[int]:
    """Bring an entry up to date, and yield how far into its file the work is."""
    path, checksums = folder / "weights.bin", []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if all(manifest[key] == value for key, value in identity.items() if key != "model"):  # names vary
            stamp, checksums = file_stamp(path), list(manifest["checksums"])
            if manifest["stamp"] == stamp and len(checksums) == len(copies):
                return
    if not checksums:
        path.unlink(missing_ok=True)  # not overwritten, as a running process may be reading an older copy
    path.touch()
    last = list(copies.values())[-1]
    if last.offset + last.size_bytes - path.stat().st_size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, "no space")

    def commit(stamp: list[int] | None) -> None:
        write_whole(folder / MANIFEST, json.dumps(identity | {"checksums": checksums, "stamp": stamp}))

    committed = 0
    with path.open("r+b", buffering=0) as raw:
        file = DiskFile(raw, direct=False)
        for index, (original, copy) in enumerate(copies.items()):
            if index == len(checksums):
                checksums.append(_write(file, original, copy))
            elif checksums[index] != _checksum(file, copy):
                checksums[index] = _write(file, original, copy)
            if copy.offset + copy.size_bytes - committed >= _COMMIT_BYTES or copy is last:
                file.sync()
                file.forget(0, 0)
                committed = copy.offset + copy.size_bytes
                commit(None)
            yield copy.offset
    commit(file_stamp(path))


def _write(file: DiskFile, original: StoredTensor, copy: StoredTensor) -> int:
    offset, checksum = copy.offset, 0
    for rows in stored_rows([original], _PIECE_BYTES):
        data = quantise(rows, copy.format)
        file.write(offset, data)
        offset += len(data)
        checksum = zlib.crc32(data.numpy().data, checksum)
    return checksum


def _checksum(file: DiskFile, copy: StoredTensor) -> int:
    checksum = 0
    for start in range(0, copy.size_bytes, _PIECE_BYTES):
        piece = torch.empty(min(_PIECE_BYTES, copy.size_bytes - start), dtype=torch.uint8)
        count = file.read(copy.offset + start, piece, len(piece))
        checksum = zlib.crc32(piece[:count].numpy().data, checksum)
    return checksum
