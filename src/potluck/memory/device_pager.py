"""The tier above RAM: keeps a fixed set of tiles on an accelerator and streams the rest to it from a pager."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from potluck.backends.accelerator import Accelerator, Mark
from potluck.memory.pager import Pager, Phase
from potluck.memory.tier import Tier
from potluck.memory.tiles import Matrix, Tile, residency_order

LANES = 2  # double buffering: one tile is copied while the one before it is computed


@dataclass
class _Lane:
    staging: torch.Tensor  # in RAM
    slot: torch.Tensor  # on the device
    copied: Mark | None  # after this the staging buffer may be filled again
    computed: Mark  # after this the slot may be filled again


class DevicePager:
    """Serves `matrices` on an accelerator. It needs no thread: Python runs ahead of the device's two streams."""

    def __init__(self, matrices: Sequence[Matrix], below: Pager, accelerator: Accelerator, tier: Tier | None) -> None:
        self._below, self._accelerator = below, accelerator
        self._order = residency_order(matrices)
        self._rank = {tile: index for index, tile in enumerate(self._order)}
        self._ends = [0, *itertools.accumulate(tile.stored.size_bytes for tile in self._order)]
        self._slot_bytes = max((tile.stored.size_bytes for tile in self._order), default=0)
        self._count = 0  # this many tiles of the order are resident, or will be once they are copied
        self._loaded: dict[Tile, torch.Tensor] = {}
        self._loaded_bytes = 0
        self._lanes: deque[_Lane] = deque()
        self.least_bytes = LANES * self._slot_bytes
        self.full_bytes = self.least_bytes + self._ends[-1]
        self.above: Callable[[Tile], bool] = lambda tile: False  # whether the caller has a tile on the device already
        below.above = lambda tile: tile in self._loaded or self.above(tile)
        if tier:
            tier.caches.append(self)

    @property
    def held_bytes(self) -> int:
        return self._loaded_bytes + len(self._lanes) * self._slot_bytes

    def homes(self) -> dict[Tile, str]:
        return self._below.homes() | dict.fromkeys(self._order[: self._count], self._accelerator.name)

    def keeps(self, tile: Tile) -> bool:
        return tile in self._loaded

    def resize(self, allowed_bytes: int) -> None:
        count = bisect.bisect_right(self._ends, max(0, allowed_bytes - self.least_bytes)) - 1
        if count == self._count:
            return
        for tile in self._order[count : self._count]:
            if self._loaded.pop(tile, None) is not None:
                self._loaded_bytes -= tile.stored.size_bytes
        self._count = count
        self._below.leave_above(count)

    def read(self, matrix: Matrix, phase: Phase = Phase.FORWARD) -> Iterator[tuple[Tile, torch.Tensor]]:
        """Each tile of a matrix with its bytes on the device. Queue all work on one before asking for the next."""
        arriving = self._below.read(matrix, phase)
        for tile in matrix.tiles:
            if (data := self._loaded.get(tile)) is not None:
                yield tile, data
            elif not self.above(tile):
                yield from self._serve(*next(arriving))
        next(arriving, None)  # lets the pager below reuse its last buffer

    def expect(self, shares: Mapping[Matrix, float]) -> None:
        self._below.expect(shares)

    def load(self) -> Iterator[int]:
        """Fill this tier and the one below, and yield the size of each tile."""
        yield from self._below.load()
        missing = [tile for tile in self._order[: self._count] if tile not in self._loaded]
        for tile, data in self._below.read_once(missing):
            for _ in self._serve(tile, data):
                yield len(data)

    def reset(self) -> None:
        self._accelerator.synchronize()
        self._lanes.clear()
        self._below.reset()

    def close(self) -> None:
        self.reset()
        self._loaded.clear()
        self._below.close()

    def _serve(self, tile: Tile, in_ram: torch.Tensor) -> Iterator[tuple[Tile, torch.Tensor]]:
        lane = self._send(in_ram)
        data = lane.slot[: len(in_ram)]
        if self._rank[tile] < self._count:
            data = self._loaded[tile] = data.clone()
            self._loaded_bytes += len(data)
        yield tile, data
        lane.computed = self._accelerator.mark_compute()

    def _send(self, data: torch.Tensor) -> _Lane:
        accelerator, size = self._accelerator, len(data)
        if len(self._lanes) < LANES:
            slot = torch.empty(self._slot_bytes, dtype=torch.uint8, device=accelerator.device)
            # The allocator may hand out memory that queued computation still uses.
            lane = _Lane(accelerator.staging(self._slot_bytes), slot, None, accelerator.mark_compute())
        else:
            lane = self._lanes.popleft()
            accelerator.host_waits(lane.copied)
        self._lanes.append(lane)
        lane.staging[:size] = data
        lane.copied = accelerator.copy(lane.staging[:size], lane.slot[:size], after=lane.computed)
        accelerator.compute_waits(lane.copied)
        return lane
