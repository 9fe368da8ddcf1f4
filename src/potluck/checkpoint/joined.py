"""A tensor whose rows lie in several places, may have several formats, and may be out of order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from potluck.checkpoint.tensors import StoredTensor


@dataclass(frozen=True)
class Permutation:
    """A matrix's rows or columns are stored out of order, in runs of `size`: run `n` is stored as run `places[n]`.

    Quantised columns cannot be moved, so a matmul leaves the weights as they lie and reorders its input or output.
    """

    of_columns: bool
    size: int
    places: tuple[int, ...]

    def indices(self) -> list[int]:
        """Where each of the model's rows or columns is stored."""
        return [place * self.size + index for place in self.places for index in range(self.size)]

    def rows_in_order(self, parts: Sequence[StoredTensor]) -> tuple[StoredTensor, ...]:
        if self.of_columns:
            return tuple(parts)
        runs = [part.rows(first, self.size) for part in parts for first in range(0, part.shape[0], self.size)]
        return tuple(runs[place] for place in self.places)


@dataclass(frozen=True)
class Joined(StoredTensor):
    """Its rows (along its last dimension) are those of the 2-D `parts`, in order. Only the parts can be read.

    Its shape is the model's. If the parts are `transposed`, their rows are its columns.
    """

    parts: tuple[StoredTensor, ...] = ()
    permutation: Permutation | None = None

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    def extents(self) -> list[StoredTensor]:
        return [extent for part in self.parts for extent in part.extents()]


def join(shape: tuple[int, ...], parts: Iterable[StoredTensor], permutation: Permutation | None = None) -> Joined:
    first, *_ = parts = tuple(parts)
    return Joined(first.name, shape, first.format, first.path, first.offset, parts=parts, permutation=permutation)


def as_rows(stored: StoredTensor, columns: int) -> StoredTensor:
    return replace(stored, shape=(math.prod(stored.shape) // columns, columns))
