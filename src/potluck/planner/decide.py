"""How a model is loaded: its draft, its tile size, and which processor runs which layers.

`decide` is a pure function of sizes and rates. `plan` prints its result, and loading obeys it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from potluck.memory.device_pager import LANES
from potluck.planner import budget
from potluck.planner.cost import Hardware, Load, Processor, pass_cost
from potluck.planner.model_info import ModelInfo
from potluck.units import MIB

_LEAST_NEW_TOKENS = 8  # for a draft to be worth its loading
_RESIDENT_SHARE = 0.9  # of the weights: with this much in memory, a pass is cheap
_DRAFT_SHARE = 0.8  # of the spare RAM: the most that a draft chosen automatically may take
_METAL_TILE_BYTES = 8 * MIB  # for larger ones its allocator takes 1 GiB at a time


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 256
    new_tokens: int = 256


@dataclass(frozen=True)
class Draft:
    """A source of drafts that has weights, which stay in RAM."""

    name: str | None  # of a small model. None is the self-draft: a 4-bit copy of the model itself
    info: ModelInfo
    required: bool = False  # whether to use it whatever it costs
    download_bytes: int = 0


@dataclass(frozen=True)
class Span:
    layers: range
    card: int | None  # None is the CPU


@dataclass(frozen=True)
class Plan:
    spans: Sequence[Span]
    tile_bytes: int
    draft: Draft | None
    hardware: Hardware  # with the free bytes that are left for weights and the KV cache


def decide(info: ModelInfo, hardware: Hardware, workload: Workload, drafts: Sequence[Draft] = ()) -> Plan:
    """The plan for a model. `drafts` are in order of preference. A pool's client has an `info` with no layers."""
    spare_bytes = hardware.cpu.room_bytes - budget.least_room_bytes(info, len(hardware.cards))
    resident = _RESIDENT_SHARE * info.paged_bytes <= (sum(hardware.rooms[1:]) or spare_bytes)  # on cards, or in RAM
    # With resident weights a pass is cheap, and so is a short answer: there, n-grams are all that pays.
    pays = not (resident and info.layers) and workload.new_tokens >= _LEAST_NEW_TOKENS
    suitable = (one for one in drafts if one.required or (pays and _suits(one, info, hardware, spare_bytes)))
    draft = next(suitable, None)

    ram_bytes = hardware.cpu.room_bytes - (budget.draft_bytes(draft.info) if draft else 0)
    stage_bytes = min([ram_bytes // (1 + len(hardware.cards)), *hardware.rooms[1:]])  # each stage has buffers in RAM
    tile_bytes = budget.choose_tile_bytes(info, stage_bytes - info.fixed_bytes, hardware.accelerated)
    if hardware.accelerated and not hardware.cards:
        tile_bytes = min(tile_bytes, max(_METAL_TILE_BYTES, budget.least_tile_bytes(info)))
    working_bytes = budget.working_bytes(info, tile_bytes)
    read_bytes = info.read_bytes(tile_bytes)
    disk_rate = hardware.disk.rate(read_bytes)
    cpu = replace(hardware.cpu, room_bytes=ram_bytes - working_bytes, link_rate=disk_rate, read_bytes=read_bytes)
    cards = [replace(one, room_bytes=one.room_bytes - working_bytes - LANES * tile_bytes) for one in hardware.cards]

    head_on_card = cards and resident and not info.layers
    spans = [Span(range(0), 0)] if head_on_card else place(info, cpu, cards, workload)
    return Plan(spans, tile_bytes, draft, replace(hardware, cpu=cpu, cards=tuple(cards)))


def _suits(draft: Draft, info: ModelInfo, hardware: Hardware, spare_bytes: int) -> bool:
    """Whether a draft can run and fits. The self-draft needs the CPU, and the KV cache of local layers."""
    can_run = draft.name or (info.layers and not hardware.accelerated)
    return bool(can_run) and budget.draft_bytes(draft.info) <= _DRAFT_SHARE * spare_bytes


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
    sizes = [layer.paged_bytes + layer.fixed_bytes + kv_bytes for layer in info.layers]
    for index in sorted(useful, key=lambda index: -cards[index].memory_rate):
        start = stop
        free_bytes = cards[index].room_bytes - (0 if spans else info.head.paged_bytes)
        # Dequantising can make a card slower than RAM. It then takes only what RAM cannot hold.
        faster = cards[index].memory_rate > cpu.memory_rate
        while start and (faster or sum(sizes[:start]) > cpu.room_bytes) and sizes[start - 1] <= free_bytes:
            start -= 1
            free_bytes -= sizes[start]
        if start < stop:
            spans.insert(0, Span(range(start, stop), index))
            stop = start
    if not stop:
        return spans or [Span(range(0), None)]

    rest = Load.of(info, info.layers[:stop], workload.prompt_tokens + workload.new_tokens // 2)

    def seconds(index: int | None) -> float:
        card = None if index is None else replace(cards[index], room_bytes=0)
        prompt = pass_cost(rest, cpu, card, workload.prompt_tokens)
        return (prompt + pass_cost(rest, cpu, card) * workload.new_tokens).seconds

    options: list[int | None] = [] if streams and cards else [None]
    if streams is not False:
        options += range(len(cards))
    chosen = min(options, key=seconds)
    # A card has one stage, so the one that takes the rest adds it to its own layers.
    counts = {span.card: len(span.layers) for span in spans}
    counts = counts | {chosen: counts[chosen] + stop} if chosen in counts else {chosen: stop} | counts
    edges = itertools.pairwise([0, *itertools.accumulate(counts.values())])
    return [Span(range(start, stop), card) for (start, stop), card in zip(edges, counts, strict=True)]
