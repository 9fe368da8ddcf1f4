"""The memory of the expert cache: slots that each hold one expert, cut from slabs that come and go with the budget."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from potluck.memory.buffers import allocate_pages
from potluck.units import MIB

_SLAB_BYTES = 32 * MIB  # so that nearly all of a slab lies on huge pages
_LEAST_SLABS = 128  # so that a small cache still follows its budget closely


class Slots:
    """First come `spare` slots, which suit every expert, and then one for each of `sizes`.

    The spare ones are all that there is in the least room. They go when every expert has a slot of its own.
    """

    def __init__(self, sizes: Sequence[int], spare: int) -> None:
        self.spare = spare
        self.sizes = np.array([max(sizes, default=0)] * spare + list(sizes), dtype=np.int64)
        self.usable = range(spare)
        self.held_bytes = 0
        self._offsets = [0, *itertools.accumulate(self.sizes.tolist())]
        self._slabs: dict[int, memoryview] = {}  # by their first slots
        self._firsts = list(range(spare + 1))  # of each slab, and then the number of slots
        slab_bytes = min(_SLAB_BYTES, sum(sizes) // _LEAST_SLABS)
        for slot in range(spare + 1, len(self.sizes) + 1):
            if slot == len(self.sizes) or self.bytes_of(range(self._firsts[-1], slot + 1)) > slab_bytes:
                self._firsts.append(slot)

    def bytes_of(self, slots: range) -> int:
        return self._offsets[slots.stop] - self._offsets[slots.start]

    def whole_slabs(self, count: int) -> int:
        """The fewest slots that include the first `count` and end with a slab."""
        return self._firsts[bisect.bisect_left(self._firsts, count)]

    def fitting(self, room_bytes: int) -> range:
        """The slots that this room allows, the spare ones included."""
        slabs = bisect.bisect_right(self._firsts, room_bytes, key=self._offsets.__getitem__) - 1
        stop = self._firsts[max(slabs, self.spare)]
        # One more slab is not worth filling if noise in the gauge would take it back.
        is_small_gain = stop == self.whole_slabs(min(self.usable.stop + 1, len(self.sizes)))
        return range(self.usable.stop if is_small_gain and not self.usable.start else stop)

    def use(self, slots: range) -> None:
        """Change the usable slots. Those that go must be empty."""
        self.usable = slots
        self.free([first for first in self._slabs if first not in slots])

    def free(self, firsts: Sequence[int]) -> None:
        """Give back the memory of the slabs that start with these slots."""
        for first in firsts:
            self._slabs.pop(first, None)
        self.held_bytes = sum(map(len, self._slabs.values()))

    def memory(self, slot: int) -> memoryview:
        slab = bisect.bisect_right(self._firsts, slot) - 1
        first = self._firsts[slab]
        if first not in self._slabs:
            self._slabs[first] = allocate_pages(self.bytes_of(range(first, self._firsts[slab + 1])))
            self.held_bytes += len(self._slabs[first])
        start = self._offsets[slot] - self._offsets[first]
        return self._slabs[first][start : start + self.bytes_of(range(slot, slot + 1))]
