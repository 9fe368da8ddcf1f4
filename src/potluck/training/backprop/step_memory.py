"""Dividing each tier before a step: working memory, then the step store, and the rest for state and weights."""

from potluck.memory.process import reuse_heap, trim_heap
from potluck.memory.step_store import StepStore
from potluck.memory.tier import Tier
from potluck.planner.machine import Allocation
from potluck.planner.train_memory import Allotment, TierLoad, allot
from potluck.planner.train_plan import TrainPlan


class StepMemory:
    def __init__(self, plan: TrainPlan, allocation: Allocation, store: StepStore) -> None:
        self._plan, self._placements, self._ram, self.store = plan, allocation.placements, allocation.ram, store
        self.allotments: dict[Tier, Allotment] = {}

    def allot(self, tokens: int, batches: int, loading: bool = False) -> None:
        """Reserve a step's memory. The step store must be empty. While `loading`, space is left for the state."""
        trim_heap()
        self._ram.observe(self.store.pool.held_bytes)
        cards = dict.fromkeys(one.tier for one in self._placements if one.tier is not self._ram)
        overflow_bytes = 0
        for tier in (*cards, self._ram):
            load = self._load(tier, loading, overflow_bytes if tier is self._ram else 0)
            own = self.allotments[tier] = allot(self._plan.job, self._plan.chunking, load, tokens, batches)
            overflow_bytes += own.overflow_bytes
            self.store.rooms[tier] = own.store_bytes
            tier.reserve(self, own.working_bytes + own.store_bytes)
        self.store.pool.limit(own.pool_bytes)
        reuse_heap(bool(own.fragmentation_bytes))

    def trim_if_short(self) -> None:
        """Called between layers, as a heap that is reused may have fragmented."""
        if self._ram.lacks(self.allotments[self._ram].fragmentation_bytes // 2):
            trim_heap()

    def _load(self, tier: Tier, loading: bool, overflow_bytes: int) -> TierLoad:
        job = self._plan.job
        placements = [one for one in self._placements if one.tier is tier]
        layers = [index for one in placements for index in one.layers]
        count = sum(len(one.layers) for one in self._placements)
        state_bytes = job.state_bytes * len(layers) // count if layers else job.state_bytes
        return TierLoad(
            layers,
            tier.room_for(self),
            # Any card multiplies faster than its link carries the results.
            spills=self._plan.spills and not any(one.accelerator for one in placements),
            weights_bytes=tier.wanted_bytes,
            state_bytes=state_bytes if loading else 0,
            overflow_bytes=overflow_bytes,
            value_bytes=max((one.dtype.itemsize for one in placements), default=4),
            has_head=self._placements[-1] in placements and job.info.head.paged_bytes > 0,
        )
