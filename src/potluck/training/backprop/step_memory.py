"""Dividing each tier before a step: working memory, then the step store, and the rest for state and weights."""

from dataclasses import replace

from potluck.backends.accelerator import Accelerator
from potluck.memory.process import reuse_heap, trim_heap
from potluck.memory.step_store import StepStore
from potluck.memory.tier import Tier
from potluck.planner.machine import Allocation
from potluck.planner.train_memory import Allotment, TierLoad, allot, working_bytes
from potluck.planner.train_plan import TrainPlan


class StepMemory:
    def __init__(self, plan: TrainPlan, allocation: Allocation, store: StepStore) -> None:
        self.plan, self._placements, self._ram, self.store = plan, allocation.placements, allocation.ram, store
        self.allotments: dict[Tier, Allotment] = {}
        self.chunking = plan.chunking  # whose micro-batches get smaller if a card runs out of memory

    def allot(self, tokens: int, batches: int, loading: bool = False) -> None:
        """Reserve a step's memory. The step store must be empty. While `loading`, space is left for the state."""
        trim_heap()
        self._ram.observe(self.store.pool.held_bytes)
        cards = dict.fromkeys(one.tier for one in self._placements if one.tier is not self._ram)
        overflow_bytes = 0
        for tier in (*cards, self._ram):
            load = self._load(tier, loading, overflow_bytes if tier is self._ram else 0)
            own = self.allotments[tier] = allot(self.plan.job, self.chunking, load, tokens, batches)
            overflow_bytes += own.overflow_bytes
            self.store.rooms[tier] = own.store_bytes
            tier.reserve(self, own.working_bytes + own.store_bytes)
        self.store.pool.limit(own.pool_bytes)
        reuse_heap(bool(own.fragmentation_bytes))

    def shrink(self, tier: Tier, card: Accelerator) -> None:
        """Plan for less of a card that has run out: at most what it has now, if another program has taken the rest."""
        card.release()
        tier.shrink()
        if tier is not self._ram:
            tier.capacity_bytes = min(tier.capacity_bytes, card.used_bytes() + card.free_bytes() - card.slack_bytes)
        job, room_bytes = self.plan.job, tier.room_for(self) + tier.state_bytes
        while self.chunking.micro_tokens >= 2 * job.longest and working_bytes(job, self.chunking) > room_bytes:
            self.chunking = replace(self.chunking, micro_tokens=self.chunking.micro_tokens // 2)

    def trim_if_short(self) -> None:
        """Called between layers, as a heap that is reused may have fragmented."""
        if self._ram.lacks(self.allotments[self._ram].fragmentation_bytes // 2):
            trim_heap()

    def _load(self, tier: Tier, loading: bool, overflow_bytes: int) -> TierLoad:
        job = self.plan.job
        placements = [one for one in self._placements if one.tier is tier]
        layers = [index for one in placements for index in one.layers]
        count = sum(len(one.layers) for one in self._placements)
        state_bytes = job.state_bytes * len(layers) // count if layers else job.state_bytes
        return TierLoad(
            layers,
            tier.room_for(self),
            spills=self.plan.spills,
            weights_bytes=tier.wanted_bytes,
            state_bytes=state_bytes if loading else 0,
            overflow_bytes=overflow_bytes,
            value_bytes=max((one.dtype.itemsize for one in placements), default=4),
            has_head=self._placements[-1] in placements and job.info.head.paged_bytes > 0,
            is_ram=tier is self._ram,
        )
