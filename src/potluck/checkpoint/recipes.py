"""Tensors that a file holds in another layout than the model's. They are converted as they are read."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.checkpoint.tensors import Bytes, Recipe, StoredTensor


def made(stored: StoredTensor, recipe: Recipe, **changes: Any) -> StoredTensor:
    return replace(stored, offset=0, recipe=recipe, **changes)


def as_floats(data: Bytes, format_name: str) -> NDArray[np.float32]:
    if format_name == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(format_name).astype(np.float32)


def _covering(flat: StoredTensor, indices: NDArray[np.int64]) -> StoredTensor:
    """The slice from the first of some indices to the last."""
    return flat.rows(int(indices[0, 0]), int(indices[-1, -1] - indices[0, 0]) + 1)


@dataclass(frozen=True)
class Scaled:
    """Quantised values and their scales, stored apart, as blocks that each start with their scale. A unit is a row.

    `body` is (rows, blocks, bytes). Each of the flat `scales` serves `span` blocks, in `height` rows.
    """

    body: StoredTensor
    scales: StoredTensor
    span: int = 1
    height: int = 1

    @property
    def unit_bytes(self) -> int:
        _, blocks, size = self.body.shape
        return blocks * (size + (1 if self._bare else 4))

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [self.body.rows(first, count), _covering(self.scales, self._places(first, count))]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        places = self._places(first, count)
        scales = self._values(int(places[0, 0]), inputs[1:])[places - places[0, 0]]
        blocks = (count, self.body.shape[1], -1)
        return np.concatenate([scales.view(np.uint8).reshape(blocks), inputs[0].reshape(blocks)], axis=2)

    @property
    def _bare(self) -> bool:
        """Whether a scale is a byte that the kernels take as it is."""
        return self.scales.format.block_bytes == 1

    def _places(self, first: int, count: int) -> NDArray[np.int64]:
        rows, blocks = np.arange(first, first + count)[:, None], np.arange(self.body.shape[1])
        return rows // self.height * math.ceil(len(blocks) / self.span) + blocks // self.span

    def _values(self, first: int, inputs: list[Bytes]) -> NDArray[np.generic]:
        return inputs[0] if self._bare else as_floats(inputs[0], self.scales.format.name)


@dataclass(frozen=True)
class PowerScaled(Scaled):
    """The same, where a byte stands for a power of two, and the kernels take it as a float32."""

    _bare = False

    def _values(self, first: int, inputs: list[Bytes]) -> NDArray[np.generic]:
        return np.ldexp(np.float32(1), inputs[0].astype(np.int32) - 127)


@dataclass(frozen=True)
class FlatScaled(Scaled):
    """The same, where a scale's blocks run on from row to row, as in bitsandbytes."""

    def _places(self, first: int, count: int) -> NDArray[np.int64]:
        blocks = self.body.shape[1]
        return np.arange(first * blocks, (first + count) * blocks).reshape(count, blocks) // self.span


@dataclass(frozen=True, kw_only=True)
class TwiceScaled(FlatScaled):
    """Double quantisation: a scale is `table[code] * factor + shift`, with a factor for each `group` of scales."""

    table: StoredTensor
    factors: StoredTensor
    group: int
    shift: float
    _bare = False

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        factors = _covering(self.factors, self._places(first, count) // self.group)
        return [*super().inputs(first, count), self.table, factors]

    def _values(self, first: int, inputs: list[Bytes]) -> NDArray[np.generic]:
        codes, table, factors = inputs
        groups = np.arange(first, first + len(codes)) // self.group - first // self.group
        return table.view(np.float32)[codes] * factors.view(np.float32)[groups] + np.float32(self.shift)
