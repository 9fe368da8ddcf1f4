"""Exact merging of LoRA adapters. Concatenated factors multiply to the sum of their products, so the ranks add up."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from potluck.backends.generic.quantise import dtype_of
from potluck.checkpoint.adapter import CONFIG_FILE, PREFIX, WEIGHTS_FILE, Adapter
from potluck.checkpoint.safetensors import read_json
from potluck.checkpoint.writer import create_file
from potluck.errors import UsageError
from potluck.formats import Format
from potluck.memory.disk import write_streaming
from potluck.model.values import read_whole
from potluck.model.weight_map import Source

_ENDS = ".lora_A.weight", ".lora_B.weight"


def merge_adapters(folders: Sequence[Path], shares: Sequence[float], out: Path, format: Format) -> None:
    """Write the weighted sum. A module that only some adapt is padded with zeros, so that the result has one rank."""
    adapters = [Adapter(str(folder)) for folder in folders]
    sides: dict[str, tuple[int, int]] = {}
    ranks = [_check(adapter, sides) for adapter in adapters]
    rank, specs = sum(ranks), {}
    for module, (outputs, inputs) in sides.items():
        specs[PREFIX + module + _ENDS[0]] = (rank, inputs), format
        specs[PREFIX + module + _ENDS[1]] = (outputs, rank), format
    places = create_file(out / WEIGHTS_FILE, specs)
    with write_streaming(out / WEIGHTS_FILE) as write:
        for module, (outputs, inputs) in sides.items():
            a, b, top = torch.zeros(rank, inputs), torch.zeros(outputs, rank), 0
            for adapter, own, share in zip(adapters, ranks, shares, strict=True):
                if module + _ENDS[0] in adapter.tensors:
                    right, left = (read_whole(Source.of(adapter.tensors[module + end])) for end in _ENDS)
                    if not (left.isfinite().all() and right.isfinite().all()):
                        raise UsageError(f"{adapter.folder} is damaged: {module} has numbers that are not finite.")
                    a[top : top + own] = right
                    b[:, top : top + own] = left * (share * adapter.scale(module, own))
                top += own
            for factor, end in zip((a, b), _ENDS, strict=True):
                write(places[PREFIX + module + end].offset, factor.to(dtype_of(format)))
    configs = [read_json(folder / CONFIG_FILE) for folder in folders]
    targets = sorted({name for config in configs for name in config["target_modules"]})
    config = configs[0] | {"r": rank, "lora_alpha": rank, "target_modules": targets}
    (out / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _check(adapter: Adapter, sides: dict[str, tuple[int, int]]) -> int:
    """Record in `sides` the shape of each matrix that the adapter changes, and return its rank."""
    ranks = set()
    for module in dict.fromkeys(name.removesuffix(_ENDS[0]).removesuffix(_ENDS[1]) for name in adapter.tensors):
        match [adapter.tensors[module + end].shape for end in _ENDS if module + end in adapter.tensors]:
            case [(rank, inputs), (outputs, same)] if rank == same:
                ranks.add(rank if sides.setdefault(module, (outputs, inputs)) == (outputs, inputs) else 0)
            case _:
                ranks.add(0)
    if len(ranks) != 1 or 0 in ranks:
        raise UsageError(f"{adapter.folder} is damaged: its factors do not fit each other, or those of the others.")
    return ranks.pop()
