"""Which processor runs which layers. These are pure functions of sizes and measured rates."""

from collections.abc import Sequence
from dataclasses import dataclass

from potluck.planner.shape import LayerShape, ModelShape


@dataclass(frozen=True)
class Processor:
    room_bytes: int  # for weights and the KV cache
    memory_rate: float  # bytes of weights a second, for one token
    flops: float
    link_rate: float  # bytes a second from the tier below: the disk for the CPU, RAM for a card


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 256
    new_tokens: int = 256


@dataclass(frozen=True)
class Span:
    layers: range
    card: int | None  # None is the CPU


def place(shape: ModelShape, cpu: Processor, cards: Sequence[Processor], workload: Workload) -> list[Span]:
    """Fill the fastest cards from the last layer down, then stream the rest to a card or compute it on the CPU."""
    spans: list[Span] = []
    stop = len(shape.layers)
    kv_bytes = shape.kv_bytes * (workload.prompt_tokens + workload.new_tokens)
    useful = [index for index, card in enumerate(cards) if card.memory_rate > cpu.memory_rate]
    for index in sorted(useful, key=lambda index: -cards[index].memory_rate):
        start, room = stop, cards[index].room_bytes - (0 if spans else shape.head.paged_bytes)
        while start and (room := room - _size(shape.layers[start - 1]) - kv_bytes) >= 0:
            start -= 1
        if start < stop:
            spans.insert(0, Span(range(start, stop), index))
            stop = start
    if not stop:
        return spans

    rest = shape.layers[:stop]
    options: dict[int | None, float] = {None: _seconds(shape, rest, cpu, None, workload)}
    options |= {index: _seconds(shape, rest, cpu, card, workload) for index, card in enumerate(cards)}
    chosen = min(options, key=options.__getitem__)
    # A card has one stage, so the one that takes the rest adds it to its own layers.
    counts = {span.card: len(span.layers) for span in spans}
    counts = counts | {chosen: counts[chosen] + stop} if chosen in counts else {chosen: stop} | counts
    starts = [sum(list(counts.values())[:index]) for index in range(len(counts))]
    return [
        Span(range(start, start + count), card) for start, (card, count) in zip(starts, counts.items(), strict=True)
    ]


def _size(layer: LayerShape) -> int:
    return layer.paged_bytes + layer.fixed_bytes


def _seconds(
    shape: ModelShape, layers: Sequence[LayerShape], cpu: Processor, card: Processor | None, workload: Workload
) -> float:
    """The time that these layers add to the workload, on the CPU or streamed to `card`."""
    paged, active = sum(layer.paged_bytes for layer in layers), sum(layer.active_bytes for layer in layers)
    from_disk = max(0.0, 1 - cpu.room_bytes / max(paged, 1))
    processor = card or cpu

    def one_pass(tokens: int) -> float:
        moved = min(paged, active * tokens)
        # Reading, copying and computing overlap, so the slowest sets the pace.
        return max(
            moved * from_disk / cpu.link_rate,
            moved / card.link_rate if card else 0,
            moved / processor.memory_rate,
            2 * tokens * active / shape.weight_bytes / processor.flops,
        )

    return one_pass(workload.prompt_tokens) + workload.new_tokens * one_pass(1)
