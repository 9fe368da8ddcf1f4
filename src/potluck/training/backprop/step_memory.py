"""Sharing out each tier before a step: working memory, then the shelf, and the rest for state and weights."""

from collections.abc import Sequence

from potluck.memory.process import reuse_heap, trim_heap
from potluck.memory.step_store import Shelf
from potluck.memory.tier import Tier
from potluck.model.assemble import Seat
from potluck.planner.train_memory import Allotment, Grain, Job, allot


class Rooms:
    def __init__(self, job: Job, grain: Grain, seats: Sequence[Seat], ram: Tier, shelf: Shelf, spills: bool) -> None:
        """`spills` says whether products that do not fit in RAM go to disk."""
        self._job, self._grain, self._seats, self._ram, self.shelf, self._spills = (
            job,
            grain,
            seats,
            ram,
            shelf,
            spills,
        )
        self.allotments: dict[Tier, Allotment] = {}

    def share(self, tokens: int, batches: int, loading: bool = False) -> None:
        """The shelf must be empty. While `loading`, room is left for state that is not resident yet."""
        job, guests_bytes, count = self._job, 0, sum(len(seat.layers) for seat in self._seats)
        trim_heap()
        self._ram.observe(self.shelf.pool.held_bytes)
        for tier in dict.fromkeys([*(seat.tier for seat in self._seats if seat.tier is not self._ram), self._ram]):
            seats = [seat for seat in self._seats if seat.tier is tier]
            layers = [index for seat in seats for index in seat.layers]
            state_bytes = job.state_bytes * len(layers) // count if layers else job.state_bytes
            # Any card multiplies faster than its link carries the results.
            own = self.allotments[tier] = allot(
                job, self._grain, layers, tokens, batches, tier.room_for(self),
                spills=self._spills and not any(seat.accelerator for seat in seats),
                weights_bytes=tier.wanted_bytes, state_bytes=state_bytes * loading,
                guests_bytes=guests_bytes if tier is self._ram else 0,
                value_bytes=max((seat.dtype.itemsize for seat in seats), default=4),
                has_head=self._seats[-1] in seats and job.shape.head.paged_bytes > 0,
            )  # fmt: skip
            guests_bytes += own.overflow_bytes
            self.shelf.rooms[tier] = own.shelf_bytes
            tier.reserve(self, own.working_bytes + own.shelf_bytes)
        self.shelf.pool.limit(own.pool_bytes)
        reuse_heap(bool(own.holes_bytes))

    def watch(self) -> None:
        """Between layers: a heap that is reused may have grown holes."""
        if self._ram.lacks(self.allotments[self._ram].holes_bytes // 2):
            trim_heap()
