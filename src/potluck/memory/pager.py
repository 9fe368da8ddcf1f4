"""Keeps a fixed set of tiles in RAM and streams the rest from disk.

Dense weights are used in a cycle, where a cache of the most recently used never hits. So the resident set is a prefix
of one fixed order, and it changes only when the tier gives the pager more or less room. Experts come last in
that order, and trade places there as they are used.
"""

import bisect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import torch

from potluck.memory.buffers import ALIGNMENT, allocate, span_bytes
from potluck.memory.disk import Reader
from potluck.memory.popularity import IN_RAM, Popularity
from potluck.memory.preload import Extent, Preload, Slab
from potluck.memory.readahead import DEPTH, ReadAhead
from potluck.memory.tier import Tier
from potluck.memory.tiles import Matrix, Tile, residency_order


class Phase(IntEnum):
    """Why a matrix is read. Each reason has its own place in the cycle."""

    FORWARD = 0
    RECOMPUTE = 1
    BACKWARD = 2


@dataclass(eq=False)
class _Slab:
    """Tiles that come and go together, in one allocation."""

    offsets: dict[Tile, int] = field(default_factory=dict)
    size_bytes: int = 0
    memory: torch.Tensor | None = None


class Pager:
    """Serves `matrices` inside the room that `tier` gives it. With no tier it streams everything.

    A `pinned` pager never streams: the tier must take its room from others.
    """

    def __init__(self, matrices: Sequence[Matrix], reader: Reader, tier: Tier | None, pinned: bool = False) -> None:
        self._pinned = pinned
        order = residency_order(matrices)
        slot_bytes = max((tile.span_bytes for tile in order), default=0)
        self._sparse = {tile for matrix in matrices if matrix.sparse for tile in matrix.tiles}
        self._slabs = _fill_slabs(order, slot_bytes, self._sparse)
        self._popularity = Popularity(
            lambda: self._sparse.intersection(self.homes()), lambda tile: tile.stored.size_bytes, IN_RAM
        )
        self._slab_of = {tile: index for index, slab in enumerate(self._slabs) for tile in slab.offsets}
        self._ends = [0, *itertools.accumulate(slab.size_bytes for slab in self._slabs)]
        self._first = self._last = 0  # the slabs in this range are resident, or will be once they are read
        self._loaded: dict[Tile, torch.Tensor] = {}
        self._slab_bytes = 0
        self.above: Callable[[Tile], bool] = lambda tile: False  # whether a faster tier has a tile, so it is not needed

        dense = [matrix for matrix in matrices if not matrix.sparse]
        # The order of use starts as a guess, and is corrected by each pass.
        self._after: dict[tuple[Matrix, Phase], tuple[Matrix, Phase]] = {}
        for phase in Phase:
            uses = [(matrix, phase) for matrix in (dense[::-1] if phase == Phase.BACKWARD else dense)]
            self._after.update(zip(uses, uses[1:] + uses[:1], strict=True))
        self._previous: tuple[Matrix, Phase] | None = None
        self._cycle = ReadAhead(reader, slot_bytes, self._needed, self._home)
        self._on_demand = ReadAhead(reader, slot_bytes, self._needed, self._home)
        self._ring_bytes = DEPTH * slot_bytes * len({matrix.sparse for matrix in matrices})
        self._tier = tier
        if tier:
            self.resize(self.least_bytes)
            tier.caches.append(self)

    @property
    def full_bytes(self) -> int:
        return self._ends[-1] - self._ends[self._first] + (self._ring_bytes if self._first else 0)

    @property
    def least_bytes(self) -> int:
        return self.full_bytes if self._pinned else min(self._ring_bytes, self.full_bytes)

    @property
    def held_bytes(self) -> int:
        return self._slab_bytes + self._cycle.held_bytes + self._on_demand.held_bytes

    def homes(self) -> dict[Tile, str]:
        """Where each resident tile is."""
        return {tile: "RAM" for slab in self._slabs[self._first : self._last] for tile in slab.offsets}

    def keeps(self, tile: Tile) -> bool:
        """Whether the bytes that were just served for a tile stay valid."""
        return tile in self._loaded

    def peek(self, tile: Tile) -> torch.Tensor | None:
        """A tile's bytes, if they are resident."""
        return self._loaded.get(tile)

    @torch.inference_mode()  # its home may have been made in a pass
    def put(self, tile: Tile, data: torch.Tensor) -> None:
        """Take a tile from a faster tier, if it has a home here."""
        being_read = tile in self._cycle or tile in self._on_demand
        if tile not in self._loaded and not being_read and (home := self._home(tile)) is not None:
            self._loaded[tile] = home[: len(data)].copy_(data)

    def trade(self, pairs: Iterable[tuple[Tile, Tile]]) -> None:
        """Exchange the places of experts' tiles of one size, as a faster tier has swapped them."""
        self._on_demand.drop()
        self._popularity.residents_changed()
        for one, other in pairs:
            self._loaded.pop(other, None)
            self._swap(one, other)

    def resize(self, allowed_bytes: int) -> None:
        if allowed_bytes >= self.full_bytes:
            last = len(self._slabs)
        else:
            room = self._ends[self._first] + max(0, allowed_bytes - self._ring_bytes)
            last = bisect.bisect_right(self._ends, room) - 1
            if last == self._last + 1:  # not worth a read if noise in the gauge would take it back
                last = self._last
        if last == len(self._slabs) > self._last:
            self.reset()  # the ring's memory is part of the room
        if last != self._last:
            self._popularity.residents_changed()
        self._evict(range(last, self._last))
        self._last = last

    def leave_above(self, count: int) -> None:
        """Keep no room for the first `count` tiles of the residency order, which a faster tier will hold."""
        if not self._tier:
            return
        sizes = itertools.accumulate(len(slab.offsets) for slab in self._slabs)
        first = bisect.bisect_right(list(sizes), count)
        if first != self._first:
            self._evict(range(self._first, min(first, self._last)))
            self._popularity.residents_changed()
            self._first, self._last = first, max(first, self._last)
            self._tier.rebalance()

    def read(self, matrix: Matrix, phase: Phase = Phase.FORWARD) -> Iterator[tuple[Tile, torch.Tensor]]:
        """Each tile of a matrix with its bytes, which are valid until the next is asked for."""
        ahead = self._on_demand if matrix.sparse else self._cycle
        if not matrix.sparse:
            if self._previous:
                self._after[self._previous] = matrix, phase
            self._previous = matrix, phase
        for index, tile in enumerate(matrix.tiles):
            if self.above(tile):
                continue
            if tile not in self._loaded and tile not in ahead:
                rest = matrix.tiles[index:]
                ahead.follow(self._absent(rest) if matrix.sparse else self._laps(matrix, phase, index))
            yield from self._serve(tile, ahead)

    def read_further(self, size_bytes: int) -> None:
        """Read this much further ahead than usual. The caller must have reserved it in the tier."""
        self._cycle.extend(size_bytes)

    def expect(self, shares: Mapping[Matrix, float]) -> None:
        """Start on the sparse matrices that will be read next, in this order.

        Each comes with the share of the pass's tokens that use it, which is 0 for a guess.
        """
        tiles = {tile: share for matrix, share in shares.items() for tile in matrix.tiles}
        self._popularity.record(tiles.items())
        ahead = self._on_demand
        for tile in self._absent(tiles):
            if tiles[tile] and self._slab_of[tile] >= self._last and tile not in ahead:
                resident = self._popularity.displaced_by(tile, lambda other: other in tiles or other in ahead)
                if resident:
                    self._swap(resident, tile)
        ahead.redirect(list(self._absent(tiles)))

    def load(self) -> Iterator[int]:
        """Read the resident set now, and yield the size of each tile."""
        return (tile.stored.size_bytes for tile, _ in self.read_once(list(self._absent(self.homes()))))

    def resident_slabs(self) -> dict[Slab, _Slab]:
        """The resident slabs that are plain copies of ranges of files, by those ranges."""
        slabs = self._slabs[self._first : self._last]
        plain = [slab for slab in slabs if all(map(self._is_plain, slab.offsets))]
        return {tuple(map(_extent, slab.offsets)): slab for slab in plain}

    def adopt(self, preload: Preload) -> None:
        """Take the resident slabs that have been read already."""
        self.reset()
        for extents, slab in self.resident_slabs().items():
            if (memory := preload.take(extents)) is None:
                continue
            if slab.memory is None:
                self._slab_bytes += slab.size_bytes
            slab.memory = torch.frombuffer(memory, dtype=torch.uint8)
            for tile, offset in slab.offsets.items():
                start = offset + tile.stored.offset % ALIGNMENT
                self._loaded[tile] = slab.memory[start : start + tile.stored.size_bytes]

    def read_once(self, tiles: Sequence[Tile]) -> Iterator[tuple[Tile, torch.Tensor]]:
        """Like `read`, for any tiles, outside a pass. They come in the order of their files."""
        tiles = sorted(tiles, key=lambda tile: (tile.stored.path, tile.stored.offset))
        self._on_demand.drop()  # two reads into one home would disturb each other
        self._cycle.follow(self._absent(tiles))
        for tile in tiles:
            yield from self._serve(tile, self._cycle)

    def reset(self) -> None:
        """Abandon the reads in flight."""
        self._cycle.reset()
        self._on_demand.reset()
        self._previous = None

    def close(self) -> None:
        self.reset()
        self._evict(range(len(self._slabs)))

    def _serve(self, tile: Tile, ahead: ReadAhead) -> Iterator[tuple[Tile, torch.Tensor]]:
        if (data := self._loaded.get(tile)) is not None:
            yield tile, data
            return
        data, at_home = ahead.take(tile)
        if at_home:
            self._loaded[tile] = data
        yield tile, data
        ahead.release()

    def _is_plain(self, tile: Tile) -> bool:
        """Whether it stays in its place, and is used as it lies in its file."""
        stored = tile.stored
        return tile not in self._sparse and not stored.recipe and stored.offset % stored.format.alignment == 0

    def _needed(self, tile: Tile) -> bool:
        return tile not in self._loaded and not self.above(tile)

    def _absent(self, tiles: Iterable[Tile]) -> Iterator[Tile]:
        return filter(self._needed, tiles)

    def _laps(self, matrix: Matrix, phase: Phase, index: int) -> Iterator[Tile]:
        """The tiles that will be needed, from this one on, until a whole pass needs none."""
        idle = 0
        while idle <= len(self._after):
            idle += 1
            for tile in self._absent(matrix.tiles[index:]):
                idle = 0
                yield tile
            (matrix, phase), index = self._after[matrix, phase], 0

    def _home(self, tile: Tile) -> torch.Tensor | None:
        index = self._slab_of[tile]
        if not self._first <= index < self._last:
            return None
        slab = self._slabs[index]
        if slab.memory is None:
            slab.memory = allocate(slab.size_bytes)
            self._slab_bytes += slab.size_bytes
        return slab.memory[slab.offsets[tile] : slab.offsets[tile] + tile.span_bytes]

    def _swap(self, resident: Tile, tile: Tile) -> None:
        """Exchange two tiles' places in the order. The newcomer is then read straight into its home."""
        self._loaded.pop(resident, None)
        here, there = self._slabs[self._slab_of[resident]], self._slabs[self._slab_of[tile]]
        here.offsets[tile], there.offsets[resident] = here.offsets.pop(resident), there.offsets.pop(tile)
        self._slab_of[tile], self._slab_of[resident] = self._slab_of[resident], self._slab_of[tile]

    def _evict(self, indices: range) -> None:
        for slab in self._slabs[indices.start : indices.stop]:
            for tile in slab.offsets:
                self._loaded.pop(tile, None)
                for ahead in (self._cycle, self._on_demand):
                    if tile in ahead:
                        ahead.drop()
            if slab.memory is not None:
                slab.memory = None
                self._slab_bytes -= slab.size_bytes


def _extent(tile: Tile) -> Extent:
    return os.path.abspath(tile.stored.path), tile.stored.offset // ALIGNMENT * ALIGNMENT, tile.span_bytes


def _fill_slabs(tiles: Sequence[Tile], slab_bytes: int, sparse: set[Tile]) -> list[_Slab]:
    slabs: list[_Slab] = []
    for tile in tiles:
        # A sparse tile's place must suit any other of its size, however that lies in its file.
        size_bytes = span_bytes(ALIGNMENT - 1, tile.stored.size_bytes) if tile in sparse else tile.span_bytes
        if not slabs or slabs[-1].size_bytes + size_bytes > slab_bytes:
            slabs.append(_Slab())
        slabs[-1].offsets[tile] = slabs[-1].size_bytes
        slabs[-1].size_bytes += size_bytes
    return slabs
