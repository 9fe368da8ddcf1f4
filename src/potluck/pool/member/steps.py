"""Checking a step that came from another machine."""

from potluck.model.forward_batch import ForwardBatch
from potluck.net.transport.message import ProtocolError

LONGEST_TEXT = 1 << 20  # for a model that states no limit


def check_step(step: ForwardBatch, most_tokens: int, context: int | None) -> None:
    context, runs = context or LONGEST_TEXT, step.runs()
    if not (
        0 < len(step) == len(step.positions) == len(step.parents) == len(step.lengths) <= most_tokens
        and len(runs) == len(set(step.sequences))
        and all(0 <= position < context for position in step.positions)
        and all(0 <= length <= 2 * context for length in step.lengths)
        and min(step.parents) >= -1
        and not step.stand_in
    ):
        raise ProtocolError("it sent a step that makes no sense")
