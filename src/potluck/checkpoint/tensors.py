"""Where a tensor's bytes lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from potluck.errors import UsageError
from potluck.formats import Format

if TYPE_CHECKING:  # --help imports this module, and need not wait for numpy
    import numpy as np

MAX_TENSORS = 200_000  # in one file
Bytes: TypeAlias = "np.typing.NDArray[np.uint8]"
Read = Callable[[int, int], bytes]  # (offset, size_bytes) to the bytes there


class Recipe(Protocol):
    """A conversion that makes a tensor's bytes, in units of `unit_bytes`, from tensors that are stored plainly."""

    @property
    def unit_bytes(self) -> int: ...
    def inputs(self, first: int, count: int) -> list["StoredTensor"]: ...


class Maker(Recipe, Protocol):
    """One that needs no compiled kernels."""

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes: ...


@dataclass(frozen=True)
class StoredTensor:
    """A contiguous, row-major tensor in a file or, at `offset`, in what a `recipe` makes."""

    name: str
    shape: tuple[int, ...]
    format: Format
    path: Path
    offset: int
    recipe: Recipe | None = None
    transposed: bool = False  # whether its last two dimensions are transposed, compared with the model's

    @property
    def size_bytes(self) -> int:
        return self.format.size_bytes(math.prod(self.shape))

    def rows(self, first: int, count: int) -> "StoredTensor":
        """The slice [first : first + count] of the first dimension."""
        if not first and count == self.shape[0]:
            return self
        return self._at_row(first, (count, *self.shape[1:]))

    def item(self, index: int) -> "StoredTensor":
        """The tensor at [index]."""
        return self._at_row(index, self.shape[1:])

    def _at_row(self, first: int, shape: tuple[int, ...]) -> "StoredTensor":
        """A large mixture has tens of thousands of these, and `dataclasses.replace` is several times slower."""
        offset = self.offset + self.format.size_bytes(first * math.prod(self.shape[1:]))
        return StoredTensor(self.name, shape, self.format, self.path, offset, self.recipe, self.transposed)

    def units(self) -> range:
        """The units of its recipe that it overlaps."""
        assert self.recipe
        unit_bytes = self.recipe.unit_bytes
        return range(self.offset // unit_bytes, -(-(self.offset + self.size_bytes) // unit_bytes))

    def extents(self) -> list["StoredTensor"]:
        """The stored tensors that reading this one needs."""
        if not self.recipe:
            return [self]
        inputs = self.recipe.inputs(self.units().start, len(self.units()))
        return [extent for one in inputs for extent in one.extents()]


def check_not_a_pointer(path: Path, start: bytes) -> None:
    if start == b"version ":
        raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")


def check_size(path: Path, size_bytes: int, needed_bytes: int) -> None:
    if needed_bytes > size_bytes:
        raise UsageError(
            f"{path} is truncated: it has {size_bytes:,} bytes of at least {needed_bytes:,}. "
            f"Delete {path.resolve() if path.is_symlink() else 'it'} and download it again."
        )
