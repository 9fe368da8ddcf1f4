"""The sensible ways to share a model's layers among cards and the CPU. `decide` takes the fastest."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from potluck.planner.cost import Processor
from potluck.planner.plan import Span

Counts = Mapping[int | None, int]  # of the layers on each processor, in the pipeline's order


def place(
    sizes: Sequence[int], head_bytes: int, ram_bytes: int, cards: Sequence[Processor], forced: bool
) -> Iterator[list[Span]]:
    """Fill cards with whole layers of these `sizes`, the fastest first, and give the rest to the CPU or to one card.

    Such a card streams what it cannot hold, or of a mixture holds the dense weights and some of the experts. Unless
    cards are `forced`, the slower ones may take nothing, or only what RAM cannot hold.
    """
    order = sorted(range(len(cards)), key=lambda index: -cards[index].memory_rate)
    if not sizes:  # a pool's client has only the head
        holders = [None, *(index for index in order if head_bytes <= cards[index].room_bytes)]
        yield from ([Span(range(0), holder)] for holder in holders)
        return
    fillings: list[Counts] = [{}]
    for eager in range(len(cards) if forced else 0, len(cards) + 1):
        for used in (eager, len(cards)):
            rooms = {index: cards[index].room_bytes for index in order[:used]}
            counts = _fill(sizes, head_bytes, rooms, order[eager:], ram_bytes)
            if counts not in fillings:
                fillings.append(counts)
    for counts in fillings:
        rest = len(sizes) - sum(counts.values())
        for holder in [None, *order] if rest else [next(iter(counts))]:
            # A card has one stage, so the one that takes the rest adds it to its own layers.
            yield _spans({**counts, holder: counts[holder] + rest} if holder in counts else {holder: rest, **counts})


def _fill(
    sizes: Sequence[int], head_bytes: int, rooms: Mapping[int, int], reluctant: Sequence[int], ram_bytes: int
) -> Counts:
    """Cards take layers from the last one down. A `reluctant` one stops once RAM can hold the rest."""
    counts: dict[int | None, int] = {}
    stop = len(sizes)
    for index, room_bytes in rooms.items():
        start = stop
        free_bytes = room_bytes - (0 if counts else head_bytes)
        while start and sizes[start - 1] <= free_bytes and (index not in reluctant or sum(sizes[:start]) > ram_bytes):
            start -= 1
            free_bytes -= sizes[start]
        if start < stop:
            counts = {index: stop - start, **counts}
            stop = start
    return counts


def _spans(counts: Counts) -> list[Span]:
    edges = itertools.pairwise([0, *itertools.accumulate(counts.values())])
    return [Span(range(start, stop), card) for (start, stop), card in zip(edges, counts, strict=True)]
