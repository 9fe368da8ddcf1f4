"""Which member of a pool holds which layers. These are pure functions of sizes and measured rates."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from potluck.planner.shape import ModelShape

_LAYER_S = 3e-4  # what a layer takes beside reading its weights
_HELD_TOKENS = 1024  # of KV cache that each member leaves room for
# An even split lets members work at once on prompts, clients and training. It may cost a single token this much.
_SLOWER, _UNNOTICED_S = 1.05, 0.01
_WORTH_MOVING = 1.2  # how much less even than the best a working split may be


@dataclass(frozen=True)
class Offer:
    """What a member has measured of itself. Rates are bytes a second."""

    rooms: tuple[tuple[int, float], ...]  # the size of each memory, and the rate at which one token goes through it
    disk_rate: float
    disk_bytes: int  # for its layers' files
    round_trip_s: float  # to the host
    link_rate: float  # upwards

    def __post_init__(self) -> None:
        rates = [self.disk_rate, self.link_rate, *(rate for _, rate in self.rooms)]
        sizes = [self.disk_bytes, self.round_trip_s, *(size for size, _ in self.rooms)]
        if not 0 < len(self.rooms) <= 32 or min(rates) < 1 or min(sizes) < 0 or max(*rates, *sizes) > 1e18:
            raise ValueError("an offer's figures are out of range")


@dataclass(frozen=True)
class Menu:
    """A model as a pool shares it out."""

    shape: ModelShape
    file_bytes: Sequence[int]  # of each layer, with its quantised copy
    width: int


class _Costs:
    def __init__(self, menu: Menu, offers: Sequence[Offer]) -> None:
        shape = menu.shape
        self.layers = len(shape.layers)
        self.links = [offer.round_trip_s + 4 * menu.width / offer.link_rate for offer in offers]
        held = [layer.paged_bytes + layer.fixed_bytes + _HELD_TOKENS * shape.kv_bytes for layer in shape.layers]
        sums = [
            [0, *itertools.accumulate(sizes)]
            for sizes in (held, [layer.active_bytes for layer in shape.layers], menu.file_bytes)
        ]
        self.stages = [
            {
                (start, stop): _seconds(offer, stop - start, *(one[stop] - one[start] for one in sums))
                for start, stop in itertools.combinations(range(self.layers + 1), 2)
            }
            for offer in offers
        ]

    def of(self, split: Sequence[range]) -> tuple[float, float]:
        """A token's time through the chain, and in its slowest stage."""
        used = [(self.stages[index][own.start, own.stop], self.links[index]) for index, own in enumerate(split) if own]
        return sum(map(sum, used)), max(seconds for seconds, _ in used)

    def fastest(self, most_s: float) -> list[range] | None:
        """Among splits in which no stage takes more than `most_s`."""
        best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # by the number of layers that are placed
        for stages, link_s in zip(self.stages, self.links, strict=True):
            after = {stop: (seconds, [*split, range(0)]) for stop, (seconds, split) in best.items()}
            for (start, stop), seconds in stages.items():
                if seconds <= most_s and start in best:
                    total = best[start][0] + seconds + link_s
                    if total < after.get(stop, (math.inf,))[0]:
                        after[stop] = total, [*best[start][1], range(start, stop)]
            best = after
        return best[self.layers][1] if self.layers in best else None


def _seconds(offer: Offer, layers: int, held_bytes: int, active_bytes: int, file_bytes: int) -> float:
    """For one token. The fastest memory fills first, and what fits in none is read from the disk."""
    if file_bytes > offer.disk_bytes:
        return math.inf
    seconds, left = 0.0, held_bytes
    for size_bytes, rate in sorted(offer.rooms, key=lambda room: -room[1]):
        seconds, left = seconds + min(left, size_bytes) / rate, max(0, left - size_bytes)
    seconds += left / offer.disk_rate + left / max(rate for _, rate in offer.rooms)
    return layers * _LAYER_S + seconds * active_bytes / held_bytes


def assign(menu: Menu, offers: Sequence[Offer], present: Sequence[range] | None = None) -> list[range] | None:
    """A range for each member, in their order: the most even split among those that are about as fast as any.

    One that would slow the chain gets an empty range. A `present` split is kept if it is nearly as good. The result is
    None if the members' disks cannot hold the model.
    """
    costs = _Costs(menu, offers)
    if not (split := costs.fastest(math.inf)):
        return None
    limit_s = costs.of(split)[0] * _SLOWER + _UNNOTICED_S
    low, high = 0.0, costs.of(split)[1]
    for _ in range(12):
        evener = costs.fastest(middle := (low + high) / 2)
        if evener and costs.of(evener)[0] <= limit_s:
            split, high = evener, middle
        else:
            low = middle
    if present and costs.of(present)[0] <= limit_s and costs.of(present)[1] <= costs.of(split)[1] * _WORTH_MOVING:
        return list(present)
    return split
