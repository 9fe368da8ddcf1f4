"""Any conversion of transformers' that only moves rows, followed by running it on the rows' numbers."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from potluck.checkpoint.recipes import made
from potluck.checkpoint.tensors import Bytes, StoredTensor

Rows = tuple[tuple[int, ...], tuple[StoredTensor, ...]]  # a tensor's shape, and the 2-D parts that hold its rows
_GAP = 2  # numbers left out between parts, so that no run goes on from one into the next


@dataclass(frozen=True)
class EveryOther:
    """The even rows of a tensor. A unit is a row."""

    stored: StoredTensor

    @property
    def unit_bytes(self) -> int:
        return self.stored.rows(0, 1).size_bytes

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [self.stored.rows(2 * first, 2 * count - 1)]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        return np.ascontiguousarray(inputs[0].reshape(2 * count - 1, -1)[::2])


def rearrange(model: Any, name: str, converter: Any, group: Mapping[str, Sequence[Rows]]) -> dict[str, Rows]:
    """The parameters that a `WeightConverter` makes of the tensors of each pattern. Raises if it does anything else."""
    converter = copy.deepcopy(converter)
    parts: list[StoredTensor] = []
    starts = [0]  # the number of each part's first row
    for pattern, tensors in group.items():
        for shape, own in tensors:
            numbers = []
            for part in own:
                numbers.append(torch.arange(part.shape[0], dtype=torch.float64) + starts[-1])
                starts.append(starts[-1] + part.shape[0] + _GAP)
            parts += own
            numbered = torch.cat(numbers).view((*shape[:-1], 1) if len(shape) > 1 else shape)
            converter.add_tensor(name, name, pattern, partial(torch.clone, numbered))
    if len({part.shape[1] for part in parts}) > 1 or any(part.transposed for part in parts):
        raise ValueError("the rows differ")
    results = {}
    for target, value in converter.convert(name, model=model, config=model.config).items():
        value = value[0] if isinstance(value, list) else value
        if value.dim() > 1 and value.shape[-1] != 1:
            raise ValueError("it moves columns")
        shape = (*value.shape[:-1], parts[0].shape[1]) if value.dim() > 1 else value.shape
        results[target] = tuple(shape), tuple(_pieces(value.flatten().long().numpy(), parts, starts))
    return results


def _pieces(numbers: np.ndarray, parts: Sequence[StoredTensor], starts: Sequence[int]) -> Iterator[StoredTensor]:
    for first, count, step in _runs(numbers):
        index = int(np.searchsorted(starts, first, side="right")) - 1
        covered = parts[index].rows(first - starts[index], (count - 1) * step + 1)
        if step == 1:
            yield covered
        elif covered.recipe:
            raise ValueError("its rows are both interleaved and packed")
        else:
            yield made(replace(covered, shape=(count, covered.shape[1])), EveryOther(covered))


def _runs(numbers: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Cut numbers into runs that rise by one or by two: the first, the count and the step of each."""
    steps = np.diff(numbers)
    changes = np.append(np.flatnonzero(np.diff(steps)) + 1, len(steps))
    at = 0
    while at < len(numbers):
        count, step = 1, 1
        if at < len(steps) and steps[at] in (1, 2):
            count, step = int(changes[np.searchsorted(changes, at, side="right")]) - at + 1, int(steps[at])
        yield int(numbers[at]), count, step
        at += count
