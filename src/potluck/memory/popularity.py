"""The eviction policy for experts' tiles: least frequently used, with counts that decay."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from potluck.memory.tiles import Tile

_LEAD = 0.5  # uses by which a tile must lead to displace another. A whole prompt counts as one use at most.
_REVIEW_EVERY = 64  # requests
_DECAY = 0.97  # at each review


class Popularity:
    def __init__(self, residents: Callable[[], Iterable[Tile]]) -> None:
        self._residents = residents
        self._uses: defaultdict[Tile, float] = defaultdict(float)
        self._coldest: dict[int, list[Tile]] | None = None  # for each size of tile, the least used last
        self._requests = 0

    def record(self, shares: Iterable[tuple[Tile, float]]) -> None:
        """Count one request: each tile, with the share of the pass's tokens that use it."""
        for tile, share in shares:
            self._uses[tile] += share
        self._requests += 1
        if self._requests % _REVIEW_EVERY == 0:
            for tile in self._uses:
                self._uses[tile] *= _DECAY
            self.residents_changed()

    def residents_changed(self) -> None:
        self._coldest = None

    def displaced_by(self, tile: Tile, busy: Callable[[Tile], bool]) -> Tile | None:
        """A resident of the same size that should give its place to `tile`, if there is one."""
        if self._coldest is None:
            self._coldest = defaultdict(list)
            for resident in sorted(self._residents(), key=lambda resident: -self._uses[resident]):
                self._coldest[resident.stored.size_bytes].append(resident)
        candidates, threshold = self._coldest[tile.stored.size_bytes], self._uses[tile] - _LEAD
        while candidates and threshold > 0:
            uses = self._uses[candidates[-1]]
            used_since_sorting = len(candidates) > 1 and uses > self._uses[candidates[-2]]
            if not busy(candidates[-1]) and not used_since_sorting:
                return candidates.pop() if uses < threshold else None
            candidates.pop()
        return None
