"""The shape of a matmul in which each group of a matrix's rows, such as an attention head's, has its own input."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Overlap(NamedTuple):
    """The rows that a group uses of one tile."""

    group: int
    in_tile: int  # the first of them, counted in the tile
    in_group: int  # and among the rows that the group uses
    height: int


@dataclass(frozen=True)
class Grouping:
    size: int  # the rows of each group
    used: range  # of those
    columns: int
    transposed: bool  # x[g] @ W[g], and not x[g] @ W[g].T

    @property
    def outputs(self) -> int:
        return self.columns if self.transposed else len(self.used)

    def overlaps(self, first: int, rows: int) -> Iterator[Overlap]:
        """For the tile that has these rows of the matrix."""
        for group in range(first // self.size, -(-(first + rows) // self.size)):
            top = group * self.size + self.used.start - first
            start, stop = max(top, 0), min(top + len(self.used), rows)
            if start < stop:
                yield Overlap(group, start, start - top, stop - start)
