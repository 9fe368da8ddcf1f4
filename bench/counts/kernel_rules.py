"""The bytes that a Triton kernel moves. That is the size of its operands, unless it has a rule here."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from bench.counts.experts import Experts
from bench.counts.values import touched_bytes

Arguments = Mapping[str, Any]
Rule = Callable[[Arguments, tuple[int, ...], Experts | None], int]
RULES: dict[str, Rule] = {}


def run(name: str, arguments: Arguments, grid: tuple[int, ...], experts: Experts | None) -> int:
    return RULES[name](arguments, grid, experts) if name in RULES else _operands_bytes(arguments)


def _operands_bytes(arguments: Arguments, *but: str) -> int:
    tensors = {id(one): one for name, one in arguments.items() if isinstance(one, torch.Tensor) and name not in but}
    return sum(map(touched_bytes, tensors.values()))
