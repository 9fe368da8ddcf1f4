"""A memory tier (RAM or one card), and how its budget is divided.

A pass cannot run without its activations, so they come first. State (the KV cache) comes next: a byte of it saves a
read in every pass just as a byte of weights does, and saves a write too. Weights get whatever is left.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

Levels = Sequence[tuple["Tier", torch.device]]  # where a stage may keep things, the fastest first


class Cache(Protocol):
    """A holder of copies of weights, which can be dropped at no cost."""

    @property
    def least_bytes(self) -> int: ...
    @property
    def full_bytes(self) -> int: ...
    @property
    def held_bytes(self) -> int: ...
    def resize(self, allowed_bytes: int) -> None: ...


class Store(Protocol):
    """A holder of state, which must be moved to a lower tier to make room."""

    def held_in(self, tier: "Tier") -> int: ...
    def shed(self, tier: "Tier", size_bytes: int) -> None: ...


class Tier:
    """A budget of bytes. `gauge`, if given, measures all that is really in use, whether the tier knows of it or not."""

    def __init__(self, capacity_bytes: int, gauge: Callable[[], int] | None = None) -> None:
        self.capacity_bytes = capacity_bytes
        self.caches: list[Cache] = []
        self.stores: list[Store] = []
        self.lock = threading.RLock()  # for all that use what it holds, as a reservation may move any of that
        self._gauge = gauge
        self._reserved: dict[object, int] = {}
        self._taken: dict[object, int] = {}  # the part of a reservation that stays in use, which the gauge sees too
        self._base_bytes = self._overhead_bytes = gauge() if gauge else 0

    @property
    def flexible_bytes(self) -> int:
        """What activations, state and resident weights share."""
        return self.capacity_bytes - self._overhead_bytes - sum(cache.least_bytes for cache in self.caches)

    @property
    def state_bytes(self) -> int:
        return sum(store.held_in(self) for store in self.stores)

    @property
    def idle_bytes(self) -> int:
        """What is left with every weight resident. It is negative if they do not fit."""
        return self._spare_bytes() - self.wanted_bytes

    @property
    def wanted_bytes(self) -> int:
        """What keeping every weight would take."""
        return sum(cache.full_bytes - cache.least_bytes for cache in self.caches)

    def room_for(self, owner: object) -> int:
        """The most that `owner` can reserve without moving any state out."""
        return self._spare_bytes() + self._reserved.get(owner, 0)

    def observe(self, reserved_bytes: int = 0, untouched_bytes: int = 0) -> None:
        """Notice memory that others took: the interpreter, libraries, the caller. Call it between passes.

        `reserved_bytes` are in use now, and belong to a reservation. `untouched_bytes` are held by caches, but have
        never been written to, so the gauge does not see them yet.
        """
        if self._gauge:
            known = reserved_bytes + sum(self._taken.values()) + self.state_bytes
            known += sum(cache.held_bytes for cache in self.caches) - untouched_bytes
            self._overhead_bytes = max(self._base_bytes, self._gauge() - known)

    def shrink(self) -> None:
        """Plan for less, after a card has run out."""
        self.capacity_bytes -= int(max(0, self.flexible_bytes) * 0.15)

    def lacks(self, size_bytes: int) -> bool:
        """Whether less than this is really free."""
        return self._gauge is not None and self._gauge() + size_bytes > self.capacity_bytes

    def reserve(self, owner: object, size_bytes: int, taken_bytes: int = 0) -> None:
        """Set aside `size_bytes` for `owner`, in place of what it had, whatever has to move out.

        `taken_bytes` of them are in use already, and stay so.
        """
        self._reserved[owner], self._taken[owner] = size_bytes, min(taken_bytes, size_bytes)
        self.rebalance()

    def release(self, owner: object) -> None:
        self._reserved.pop(owner, None)
        self._taken.pop(owner, None)
        self.rebalance()

    def make_room(self, size_bytes: int) -> bool:
        """Drop weights so that a store can take `size_bytes` more, if that is possible."""
        spare = self._spare_bytes() - size_bytes
        if spare >= 0:
            self._share(spare)
        return spare >= 0

    def rebalance(self) -> None:
        for store in self.stores:
            if (spare := self._spare_bytes()) < 0:
                store.shed(self, -spare)
        self._share(max(0, self._spare_bytes()))

    def _spare_bytes(self) -> int:
        return self.flexible_bytes - sum(self._reserved.values()) - self.state_bytes

    def _share(self, spare_bytes: int) -> None:
        wants = [cache.full_bytes - cache.least_bytes for cache in self.caches]
        total = max(sum(wants), 1)
        for cache, want in zip(self.caches, wants, strict=True):
            cache.resize(cache.least_bytes + min(want, spare_bytes * want // total))
