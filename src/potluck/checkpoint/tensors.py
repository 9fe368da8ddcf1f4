"""Where a tensor's bytes lie."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from potluck.formats import Format


@dataclass(frozen=True)
class StoredTensor:
    """A contiguous, row-major tensor in a file."""

    name: str
    shape: tuple[int, ...]
    format: Format
    path: Path
    offset: int

    @property
    def size_bytes(self) -> int:
        return self.format.size_bytes(math.prod(self.shape))

    def rows(self, first: int, count: int) -> "StoredTensor":
        """The slice [first : first + count] of the first dimension."""
        inner = self.shape[1:]
        return replace(
            self, shape=(count, *inner), offset=self.offset + self.format.size_bytes(first * math.prod(inner))
        )

    def item(self, index: int) -> "StoredTensor":
        """The tensor at [index]."""
        return replace(self.rows(index, 1), shape=self.shape[1:])
