"""Laying out safetensors files, so that their tensors can be written one piece at a time and in any order."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from potluck.checkpoint.safetensors import DTYPES, INDEX_FILE, SINGLE_FILE
from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import Format
from potluck.units import round_up

SHARD_BYTES = 5_000_000_000
Specs = Mapping[str, tuple[tuple[int, ...], Format]]


def lay_out_file(
    path: Path, specs: Specs, metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, StoredTensor]]:
    """The bytes that the file starts with, and the place of each tensor after them."""
    names = {format: name for name, format in DTYPES.items()}
    entries: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    starts, end = {}, 0
    for name, (shape, format) in sorted(specs.items(), key=lambda item: -item[1][1].alignment):
        starts[name], end = end, end + format.size_bytes(math.prod(shape))
        entries[name] = {"dtype": names[format], "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    header = len(text).to_bytes(8, "little") + text
    return header, {name: StoredTensor(name, *specs[name], path, len(header) + starts[name]) for name in specs}


def create_file(path: Path, specs: Specs) -> dict[str, StoredTensor]:
    """Write the header, and return the places that are left to fill."""
    header, places = lay_out_file(path, specs)
    path.write_bytes(header)
    return places


def create_model(folder: Path, specs: Specs, shard_bytes: int | None = None) -> dict[str, StoredTensor]:
    """The same for a checkpoint, in shards with an index if it is large."""
    shards: list[list[str]] = [[]]
    sizes = {name: format.size_bytes(math.prod(shape)) for name, (shape, format) in specs.items()}
    filled = 0
    for name in specs:
        if shards[-1] and filled + sizes[name] > (shard_bytes or SHARD_BYTES):
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += sizes[name]
    tensors: dict[str, StoredTensor] = {}
    for number, names in enumerate(shards, 1):
        path = folder / (SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors")
        tensors |= create_file(path, {name: specs[name] for name in names})
    if len(shards) > 1:
        places = {name: tensor.path.name for name, tensor in tensors.items()}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / INDEX_FILE).write_bytes(json.dumps(index, indent=2).encode())
    return tensors
