"""Recipes for tensors that llama.cpp's converter has changed. `unmake` is the converter's direction, for export."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.checkpoint.recipes import as_floats
from potluck.checkpoint.tensors import Bytes, StoredTensor

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Unpaired:
    """Query or key rows, from llama.cpp's interleaved RoPE pairs to transformers' two halves. A unit is a head."""

    stored: StoredTensor
    head_rows: int

    @property
    def unit_bytes(self) -> int:
        return self.stored.rows(0, self.head_rows).size_bytes

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [self.stored.rows(first * self.head_rows, count * self.head_rows)]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        return inputs[0].reshape(count, self.head_rows // 2, 2, -1).swapaxes(1, 2)

    def unmake(self, count: int, values: Floats) -> list[Floats]:
        return [values.reshape(count, 2, self.head_rows // 2, -1).swapaxes(1, 2)]


@dataclass(frozen=True)
class Alternating:
    """The rows of two tensors, interleaved. A unit is a pair of rows."""

    even: StoredTensor
    odd: StoredTensor

    @property
    def unit_bytes(self) -> int:
        return 2 * self.even.rows(0, 1).size_bytes

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [self.even.rows(first, count), self.odd.rows(first, count)]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        return np.stack([one.reshape(count, -1) for one in inputs], axis=1)

    def unmake(self, count: int, values: Floats) -> list[Floats]:
        return list(values.reshape(count, 2, -1).swapaxes(0, 1))


@dataclass(frozen=True)
class _EachValue:
    """A function of each value of a flat tensor. A unit is a float32 value."""

    stored: StoredTensor
    unit_bytes = 4

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [self.stored.rows(first, count)]


@dataclass(frozen=True)
class LessOne(_EachValue):
    """Some families' norms multiply by one plus their weight, and GGUF stores the sum."""

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        return (as_floats(inputs[0], self.stored.format.name) - 1).view(np.uint8)

    def unmake(self, count: int, values: Floats) -> list[Floats]:
        return [values + 1]


@dataclass(frozen=True)
class LogOfMinus(_EachValue):
    """GGUF stores a recurrent layer's rate of decay, and transformers the logarithm of its size."""

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        with np.errstate(divide="ignore"):
            return np.log(-as_floats(inputs[0], self.stored.format.name)).view(np.uint8)

    def unmake(self, count: int, values: Floats) -> list[Floats]:
        return [-np.exp(values)]


@dataclass(frozen=True)
class Given:
    """Integers that are in the header. A unit is one of them."""

    values: tuple[int, ...]
    unit_bytes = 8

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        return []

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        return np.array(self.values[first : first + count], np.int64).view(np.uint8)


Reversible = Unpaired | Alternating | LessOne | LogOfMinus
