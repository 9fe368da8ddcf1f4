"""Who trained each value in a round: the weights by which the sum of its updates becomes a mean."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from potluck.updates.flat_params import Sizes, Span
from potluck.volunteer.slices import Ranges, overlap


class Cover(NamedTuple):
    """Sums over the updates that have some values."""

    updates: int
    weight: float
    squared_weight: float
    weighted_late: float
    weighted_share: float

    @property
    def late(self) -> float:
        """Their mean staleness, in rounds."""
        return self.weighted_late / self.weight

    @property
    def share(self) -> float:
        """Their mean share of all the values that anyone trained in the round."""
        return self.weighted_share / self.weight

    @property
    def equal_updates(self) -> float:
        """The number of equally weighted updates whose mean would be as noisy."""
        return self.weight**2 / self.squared_weight


def key_of(ranges: Ranges | None) -> Hashable:
    """The same for updates of the same slice."""
    return None if ranges is None else tuple(ranges.items())


class Weighting:
    def __init__(self, moving: Sizes, updates: Iterable[tuple[Ranges | None, float, int]]) -> None:
        """Each update is its slice, its weight and its staleness."""
        ranges_of, terms = {}, defaultdict(list)
        for ranges, weight, late in updates:
            if weight:
                key = key_of(ranges)
                ranges_of[key] = ranges
                terms[key].append((weight, late))
        trained = _values_in(moving, ranges_of.values())
        self._slices = []
        for key, ranges in ranges_of.items():
            share = _values_in(moving, [ranges]) / trained
            covers = (Cover(1, weight, weight**2, weight * late, weight * share) for weight, late in terms[key])
            self._slices.append((ranges, _joined(covers)))

    def at(self, span: Span) -> list[tuple[slice, Cover | None]]:
        """A span cut into pieces that have the same trainers throughout. None is for nobody."""
        places = [(hit[0], cover) for ranges, cover in self._slices if (hit := overlap(ranges, span))]
        cuts = sorted({0, span.size, *(edge for at, _ in places for edge in (at.start, at.stop))})
        pieces = []
        for start, stop in itertools.pairwise(cuts):
            covers = [cover for at, cover in places if at.start <= start < at.stop]
            pieces.append((slice(start, stop), _joined(covers) if covers else None))
        return pieces


def _values_in(moving: Sizes, slices: Collection[Ranges | None]) -> int:
    """The number of values that any of these slices has."""
    if None in slices:
        return sum(moving.values())
    count = 0
    for name in moving:
        reached = 0
        for start, stop in sorted((one[name].start, one[name].stop) for one in slices if one and name in one):
            count += max(0, stop - max(start, reached))
            reached = max(reached, stop)
    return count


def _joined(covers: Iterable[Cover]) -> Cover:
    return Cover._make(map(sum, zip(*covers, strict=True)))
