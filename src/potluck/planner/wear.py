"""What training costs the disk: an estimate from sizes and rates, made before anything is written."""

from dataclasses import dataclass

from potluck.planner.training import HEAD_BATCHES, Allotment, Grain, Job, allot, taped_values

_DAY_S = 86400
_EFFICIENCY = 0.7  # of the measured rate of products, over a whole step
_SAVED_BYTES_A_SECOND = 3e6  # about 250 GB a day


@dataclass(frozen=True)
class Wear:
    spill_bytes: int  # the most that is in the spill file
    daily_bytes: int  # written
    daily_tape_bytes: int  # the part of that which recomputing would save


def save_interval_s(resident_bytes: int, last_save_s: float) -> float:
    """A save writes the resident state. Saves take a twentieth of the time at most, and are rarer if they are large."""
    return max(20 * last_save_s, min(1800, max(30, resident_bytes / _SAVED_BYTES_A_SECOND)))


def whole_allotment(job: Job, grain: Grain, room_bytes: int, spills: bool, tokens: int) -> Allotment:
    """As if one tier held all the room."""
    return allot(
        job, grain, range(len(job.shape.layers)), tokens, -(-tokens // grain.micro_tokens), room_bytes, spills=spills,
        weights_bytes=0 if job.full else job.shape.paged_bytes, state_bytes=job.state_bytes,
    )  # fmt: skip


def estimate_wear(job: Job, grain: Grain, room_bytes: int, spills: bool, flops: float, disk_rate: float) -> Wear:
    shape, tokens = job.shape, job.step_tokens
    own = whole_allotment(job, grain, room_bytes, spills, tokens)
    resident = max(0, min(job.state_bytes, room_bytes - own.working_bytes - own.shelf_bytes))
    sweep, gradients = min(tokens, grain.sweep_tokens), sum(job.gradient_bytes)
    inputs = 4 * sweep * len(shape.layers) * job.width
    tape = 4 * sweep * (sum(taped_values(job, layer) for layer in shape.layers) + shape.vocabulary) * spills
    # Gradients that do not fit are written for each sweep, or for each micro-batch where they cannot be held.
    batches = -(-sweep // grain.micro_tokens)
    rewrites = (gradients - job.gradient_bytes[-1]) * (1 if own.holds_layer or not job.full else batches)
    rewrites += job.gradient_bytes[-1] * (batches + (1 if own.holds_head else batches // HEAD_BATCHES))
    spilled_tape = min(tape, max(0, inputs + tape - own.shelf_bytes))
    spilled_rest = max(0, inputs - own.shelf_bytes) + rewrites * max(0, 1 - own.shelf_bytes / max(1, gradients))
    step_bytes = job.state_bytes - resident + (spilled_tape + spilled_rest) * tokens / sweep

    active = (shape.head.active_bytes + sum(layer.active_bytes for layer in shape.layers)) / shape.weight_bytes
    passes = (3 if job.full else 2) + 1 - own.taped_share
    step_s = 2 * passes * active * tokens / flops / _EFFICIENCY + (job.state_bytes - resident) / disk_rate
    daily = step_bytes / step_s + resident / max(step_s, save_interval_s(resident, resident / disk_rate))
    spill_bytes = max(0, inputs + tape + gradients - own.shelf_bytes) if own.overflow_bytes else 0
    return Wear(spill_bytes, int(daily * _DAY_S), int(spilled_tape * tokens / sweep / step_s * _DAY_S))
