"""How fast a model will generate, once it is loaded as a plan says."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from potluck.planner import budget
from potluck.planner.cost import Cost, Load, Processor, pass_cost
from potluck.planner.decide import Draft, Plan
from potluck.planner.model_info import ModelInfo

USUAL_CONTEXT = 256
# The chance that a tree holds the next token at each depth. These reproduce the means of the drafting benchmark.
_SMALL_MODEL_ACCEPTANCE, _SELF_DRAFT_ACCEPTANCE = 0.8, 0.92
_MAX_DEPTH, _NODES_A_LEVEL = 12, 2
PassCost = Callable[[int], Cost]  # for a number of tokens


@dataclass(frozen=True)
class Forecast:
    token: Cost
    prompt_token: Cost
    places: dict[str, int]  # bytes of weights, in "vram", "ram" and "disk"
    spill_bytes: int  # of the KV cache


def forecast(
    info: ModelInfo, plan: Plan, context: int, draft_cpu: Processor | None = None, remote: PassCost | None = None
) -> Forecast:
    """The cost of a token. `draft_cpu` has the rates for the draft's format. `remote` is a pool's part of a pass."""
    cpu, cards = plan.hardware.cpu, plan.hardware.cards
    stages, places, spill_bytes = [], Counter[str](), 0.0
    free_bytes = max(0, cpu.room_bytes - info.fixed_bytes)
    for span in sorted(plan.spans, key=lambda span: span.card is None):
        load = Load.of(info, info.layers[span.layers.start : span.layers.stop], context, head=span is plan.spans[-1])
        card = None if span.card is None else cards[span.card]
        on_card = min(load.size_bytes, max(0, card.room_bytes)) if card else 0
        in_ram = min(load.size_bytes - on_card, free_bytes)
        stages.append((load, replace(cpu, room_bytes=int(in_ram) + 1), card))
        free_bytes -= int(in_ram)
        kv_bytes = load.kv_bytes  # which comes first in each tier
        for name, size in (("vram", on_card), ("ram", in_ram), ("disk", load.size_bytes - on_card - in_ram)):
            places[name] += int(max(0, size - kv_bytes))
            kv_bytes = max(0, kv_bytes - size)
        spill_bytes += max(0, load.kv_bytes - on_card - in_ram)

    def one_pass(tokens: int) -> Cost:
        return sum((pass_cost(*stage, tokens) for stage in stages), remote(tokens) if remote else Cost())

    token = _speculative(one_pass, plan.draft, draft_cpu or cpu, context) if plan.draft else one_pass(1)
    room_bytes = cpu.room_bytes + budget.working_bytes(info, plan.tile_bytes)
    chunk = min(context // 2, budget.pass_tokens(info, room_bytes // 2, plan.hardware.accelerated))
    return Forecast(token, one_pass(chunk) * (1 / chunk), dict(+places), int(spill_bytes))


def _speculative(one_pass: PassCost, draft: Draft, cpu: Processor, context: int) -> Cost:
    """A token's cost at the best depth of drafting."""
    load = Load.of(draft.info, draft.info.layers, context, head=True)
    drafting = pass_cost(load, replace(cpu, room_bytes=int(load.size_bytes) + 1))
    acceptance = _SMALL_MODEL_ACCEPTANCE if draft.name else _SELF_DRAFT_ACCEPTANCE

    def at_depth(depth: int) -> Cost:
        tokens = sum(acceptance**level for level in range(depth + 1))
        return (one_pass(1 + _NODES_A_LEVEL * depth) + drafting * depth) * (1 / tokens)

    return min(map(at_depth, range(_MAX_DEPTH + 1)), key=lambda cost: cost.seconds)
