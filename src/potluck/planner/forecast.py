"""How fast a computer will generate: the decisions that loading will take, and their cost."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from potluck.memory.device_pager import LANES
from potluck.planner import budget
from potluck.planner.cost import Cost, Hardware, Load, Processor, pass_cost
from potluck.planner.model_info import ModelInfo
from potluck.planner.placement import Span, Workload, place

# The chance that a tree holds the next token at each depth. These reproduce the means of the drafting benchmark.
SMALL_MODEL_AGREES, OWN_COPY_AGREES = 0.8, 0.92
USUAL_CONTEXT = 256
_DEEPEST, _NODES_A_LEVEL = 12, 2


@dataclass(frozen=True)
class Draft:
    size_bytes: int  # in RAM
    token: Cost
    agrees: float

    @classmethod
    def of(cls, info: ModelInfo, cpu: Processor, context: int, agrees: float) -> "Draft":
        load = Load.of(info, info.layers, context, head=True)
        resident = replace(cpu, room_bytes=int(load.size_bytes) + 1)
        return cls(budget.draft_bytes(info), pass_cost(load, resident), agrees)


@dataclass(frozen=True)
class Forecast:
    token: Cost
    prompt_token: Cost
    places: dict[str, int]  # bytes of weights, in "vram", "ram" and "disk"
    spans: Sequence[Span]
    spill_bytes: int  # of the KV cache


def drafted(one_pass: Callable[[int], Cost], draft: Draft | None) -> Cost:
    """A token's cost at the best depth of drafting. `one_pass` is the model's, for a number of tokens."""
    if not draft:
        return one_pass(1)
    costs = (
        (one_pass(1 + _NODES_A_LEVEL * depth) + draft.token * depth)
        * (1 / sum(draft.agrees**level for level in range(depth + 1)))
        for depth in range(_DEEPEST + 1)
    )
    return min(costs, key=lambda cost: cost.seconds)


def forecast(
    info: ModelInfo, hardware: Hardware, context: int, draft: Draft | None = None, streams: bool | None = None,
    elsewhere: Callable[[int], Cost] = lambda _: Cost(),
) -> Forecast:  # fmt: skip
    """`streams` overrules where the layers that no card holds are computed. `elsewhere` is a pool's part of a pass."""
    room_bytes = hardware.cpu.room_bytes - (draft.size_bytes if draft else 0)
    tile_bytes = budget.tile_bytes_for(info, room_bytes, hardware.rooms[1:], hardware.accelerated)
    working_bytes = budget.working_bytes(info, tile_bytes)
    cards = [replace(one, room_bytes=one.room_bytes - working_bytes - LANES * tile_bytes) for one in hardware.cards]
    read_bytes = info.read_bytes(tile_bytes)
    disk_rate = hardware.disk.rate(read_bytes)
    cpu = replace(hardware.cpu, room_bytes=room_bytes - working_bytes, link_rate=disk_rate, read_bytes=read_bytes)
    workload = Workload(context // 2, context - context // 2)
    spans = place(info, cpu, cards, workload, streams)

    placements, left_bytes, spill_bytes = [], max(0, cpu.room_bytes - info.fixed_bytes), 0.0
    places = Counter[str]()
    for span in sorted(spans, key=lambda span: span.card is None):
        load = Load.of(info, info.layers[span.layers.start : span.layers.stop], context, head=span is spans[-1])
        card = None if span.card is None else cards[span.card]
        on_card = min(load.size_bytes, max(0, card.room_bytes)) if card else 0
        in_ram = min(load.size_bytes - on_card, left_bytes)
        placements.append((load, replace(cpu, room_bytes=int(in_ram) + 1), card))
        left_bytes -= int(in_ram)
        kv_bytes = load.kv_bytes  # which comes first in each tier
        for name, size in (("vram", on_card), ("ram", in_ram), ("disk", load.size_bytes - on_card - in_ram)):
            places[name] += int(max(0, size - kv_bytes))
            spill_bytes += kv_bytes * (name == "disk")
            kv_bytes = max(0, kv_bytes - size)

    def one_pass(tokens: int) -> Cost:
        return sum((pass_cost(*placement, tokens) for placement in placements), elsewhere(tokens))

    chunk = min(workload.prompt_tokens or 1, budget.pass_tokens(info, room_bytes // 2, hardware.accelerated))
    return Forecast(drafted(one_pass, draft), one_pass(chunk) * (1 / chunk), dict(+places), spans, int(spill_bytes))
