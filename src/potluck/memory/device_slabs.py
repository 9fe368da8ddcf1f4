"""The places of resident weights on an accelerator: a few large slabs, as many allocations would fragment it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from potluck.backends.backend import Backend
from potluck.backends.limits import CARD_ALIGNMENT
from potluck.memory.tiles import Tile
from potluck.units import GIB, round_up

_LARGEST_BYTES = GIB


class Unit:
    """Tiles that come and go together: one dense tile, or all of an expert's."""

    def __init__(self, tiles: Sequence[Tile], rank: int) -> None:
        sizes = [round_up(tile.stored.size_bytes, CARD_ALIGNMENT) for tile in tiles]
        self.offsets = dict(zip(tiles, itertools.accumulate(sizes, initial=0), strict=False))
        self.size_bytes = sum(sizes)
        self.sizes = tuple(tile.stored.size_bytes for tile in tiles)
        self.rank = rank  # its place in the order of residency


@dataclass(eq=False)
class _Slab:
    ranks: range
    memory: torch.Tensor | None = None


class Slabs:
    """Places for the first `count` of `units`.

    Each slab takes half of the room that is left. So they are few, and the last ones, which go first, are small.
    """

    def __init__(self, units: Sequence[Unit], backend: Backend) -> None:
        self._ends = [0, *itertools.accumulate(unit.size_bytes for unit in units)]
        self._backend = backend
        self._slabs: list[_Slab] = []
        self.full_bytes = self._ends[-1]

    @property
    def count(self) -> int:
        return self._slabs[-1].ranks.stop if self._slabs else 0

    @property
    def held_bytes(self) -> int:
        return sum(len(slab.memory) for slab in self._slabs if slab.memory is not None)

    def fitting(self, size_bytes: int) -> int:
        """How many units fit."""
        return bisect.bisect_right(self._ends, max(0, size_bytes)) - 1

    def shrink(self, count: int) -> None:
        """Drop whole slabs, until there are at most `count` places."""
        while self.count > count:
            self._slabs.pop()

    def grow(self, count: int) -> None:
        while (start := self.count) < count:
            size_bytes = min(_LARGEST_BYTES, (self._ends[count] - self._ends[start]) // 2)
            stop = max(start + 1, self.fitting(self._ends[start] + size_bytes))
            self._slabs.append(_Slab(range(start, stop)))

    @torch.inference_mode(False)  # or a slab could not be filled outside a pass
    def place(self, unit: Unit) -> torch.Tensor:
        slab = self._slabs[bisect.bisect_right(self._slabs, unit.rank, key=lambda slab: slab.ranks.stop)]
        base = self._ends[slab.ranks.start]
        if slab.memory is None:
            slab.memory = self._backend.allocate(self._ends[slab.ranks.stop] - base)
        return slab.memory[self._ends[unit.rank] - base :][: unit.size_bytes]
