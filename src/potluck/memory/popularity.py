"""The eviction policy for experts on a card: least frequently used, with counts that decay."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

_DECAY = 0.97  # at each review
Item = TypeVar("Item")


@dataclass(frozen=True)
class Policy:
    """How far ahead an item must be to displace another. A whole prompt counts as one use at most."""

    lead: float  # in uses
    ratio: float
    review_every: int  # requests


ON_CARD = Policy(3.0, 1.25, 1024)  # a swap costs a copy across PCIe, which only many later uses repay


class Popularity(Generic[Item]):
    """Items can take each other's places if they have the same `size`."""

    def __init__(
        self, residents: Callable[[], Iterable[Item]], size: Callable[[Item], Hashable], policy: Policy
    ) -> None:
        self._residents, self._size, self._policy = residents, size, policy
        self._uses: defaultdict[Item, float] = defaultdict(float)
        self._coldest: dict[Hashable, list[Item]] | None = None  # for each size, the least used last
        self._requests = 0

    def record(self, shares: Iterable[tuple[Item, float]]) -> None:
        """Count one request: each item, with the share of the pass's tokens that use it."""
        for item, share in shares:
            self._uses[item] += share
        self._requests += 1
        if self._requests % self._policy.review_every == 0:
            for item in self._uses:
                self._uses[item] *= _DECAY
            self.residents_changed()

    def residents_changed(self) -> None:
        self._coldest = None

    def is_proven(self, item: Item) -> bool:
        """Whether it would displace an item that is never used."""
        return self._uses[item] > self._policy.lead

    def displaced_by(self, item: Item, busy: Callable[[Item], bool]) -> Item | None:
        """A resident of the same size that should give its place to `item`, if there is one."""
        if self._coldest is None:
            self._coldest = defaultdict(list)
            for resident in sorted(self._residents(), key=lambda resident: -self._uses[resident]):
                self._coldest[self._size(resident)].append(resident)
        candidates = self._coldest[self._size(item)]
        threshold = (self._uses[item] - self._policy.lead) / self._policy.ratio
        while candidates and threshold > 0:
            uses = self._uses[candidates[-1]]
            used_since_sorting = len(candidates) > 1 and uses > self._uses[candidates[-2]]
            if not busy(candidates[-1]) and not used_since_sorting:
                return candidates.pop() if uses < threshold else None
            candidates.pop()
        return None
