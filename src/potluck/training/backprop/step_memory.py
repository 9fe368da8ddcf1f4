"""Sharing out each tier before a step: working memory, then the step store, and the rest for state and weights."""

from collections.abc import Sequence

from potluck.memory.process import reuse_heap, trim_heap
from potluck.memory.step_store import StepStore
from potluck.memory.tier import Tier
from potluck.planner.machine import Placement
from potluck.planner.train_memory import Allotment, Chunking, Job, allot


class StepMemory:
    def __init__(
        self, job: Job, chunking: Chunking, placements: Sequence[Placement], ram: Tier, store: StepStore, spills: bool
    ) -> None:
        """`spills` says whether products that do not fit in RAM go to disk."""
        self._job, self._chunking, self._placements, self._ram, self.store, self._spills = (
            job,
            chunking,
            placements,
            ram,
            store,
            spills,
        )
        self.allotments: dict[Tier, Allotment] = {}

    def share(self, tokens: int, batches: int, loading: bool = False) -> None:
        """The step store must be empty. While `loading`, room is left for state that is not resident yet."""
        job, guests_bytes, count = self._job, 0, sum(len(placement.layers) for placement in self._placements)
        trim_heap()
        self._ram.observe(self.store.pool.held_bytes)
        for tier in dict.fromkeys(
            [*(placement.tier for placement in self._placements if placement.tier is not self._ram), self._ram]
        ):
            placements = [placement for placement in self._placements if placement.tier is tier]
            layers = [index for placement in placements for index in placement.layers]
            state_bytes = job.state_bytes * len(layers) // count if layers else job.state_bytes
            # Any card multiplies faster than its link carries the results.
            own = self.allotments[tier] = allot(
                job, self._chunking, layers, tokens, batches, tier.room_for(self),
                spills=self._spills and not any(placement.accelerator for placement in placements),
                weights_bytes=tier.wanted_bytes, state_bytes=state_bytes * loading,
                guests_bytes=guests_bytes if tier is self._ram else 0,
                value_bytes=max((placement.dtype.itemsize for placement in placements), default=4),
                has_head=self._placements[-1] in placements and job.info.head.paged_bytes > 0,
            )  # fmt: skip
            guests_bytes += own.overflow_bytes
            self.store.rooms[tier] = own.store_bytes
            tier.reserve(self, own.working_bytes + own.store_bytes)
        self.store.pool.limit(own.pool_bytes)
        reuse_heap(bool(own.holes_bytes))

    def watch(self) -> None:
        """Between layers: a heap that is reused may have grown holes."""
        if self._ram.lacks(self.allotments[self._ram].holes_bytes // 2):
            trim_heap()
