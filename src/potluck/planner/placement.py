"""Which processor runs which layers. These are pure functions of sizes and measured rates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from potluck.planner.cost import Load, Processor, pass_cost
from potluck.planner.model_info import LayerInfo, ModelInfo


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 256
    new_tokens: int = 256


@dataclass(frozen=True)
class Span:
    layers: range
    card: int | None  # None is the CPU


def place(
    info: ModelInfo, cpu: Processor, cards: Sequence[Processor], workload: Workload, streams: bool | None = None
) -> list[Span]:
    """Fill the fastest cards from the last layer down, then stream the rest to a card or compute it on the CPU.

    Unless `streams` says which, that is whichever is faster.
    """
    spans: list[Span] = []
    stop = len(info.layers)
    kv_bytes = info.kv_bytes * (workload.prompt_tokens + workload.new_tokens)
    useful = [index for index, card in enumerate(cards) if card.memory_rate > min(cpu.memory_rate, cpu.link_rate)]
    sizes = [_size(layer) + kv_bytes for layer in info.layers]
    for index in sorted(useful, key=lambda index: -cards[index].memory_rate):
        start, room = stop, cards[index].room_bytes - (0 if spans else info.head.paged_bytes)
        # Widening quantised weights can make a card slower than RAM. It then takes only what RAM cannot hold.
        faster = cards[index].memory_rate > cpu.memory_rate
        while start and (faster or sum(sizes[:start]) > cpu.room_bytes) and (room := room - sizes[start - 1]) >= 0:
            start -= 1
        if start < stop:
            spans.insert(0, Span(range(start, stop), index))
            stop = start
    if not stop:
        return spans or [Span(range(0), None)]

    rest = Load.of(info, info.layers[:stop], workload.prompt_tokens + workload.new_tokens // 2)
    options: dict[int | None, float] = {} if streams and cards else {None: _seconds(rest, cpu, None, workload)}
    if streams is not False:
        options |= {
            index: _seconds(rest, cpu, replace(card, room_bytes=0), workload) for index, card in enumerate(cards)
        }
    chosen = min(options, key=options.__getitem__)
    # A card has one stage, so the one that takes the rest adds it to its own layers.
    counts = {span.card: len(span.layers) for span in spans}
    counts = counts | {chosen: counts[chosen] + stop} if chosen in counts else {chosen: stop} | counts
    starts = [sum(list(counts.values())[:index]) for index in range(len(counts))]
    return [
        Span(range(start, start + count), card) for start, (card, count) in zip(starts, counts.items(), strict=True)
    ]


def _size(layer: LayerInfo) -> int:
    return layer.paged_bytes + layer.fixed_bytes


def _seconds(load: Load, cpu: Processor, card: Processor | None, workload: Workload) -> float:
    return (
        pass_cost(load, cpu, card, workload.prompt_tokens) + pass_cost(load, cpu, card) * workload.new_tokens
    ).seconds
