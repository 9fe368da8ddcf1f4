"""What a step of training costs in time and in writing: an estimate from sizes and rates."""

from dataclasses import dataclass

from potluck.planner.cost import TILE_CALLS, Cost, Hardware, Load, overlapped, slowest
from potluck.planner.train_memory import HEAD_BATCHES, Allotment, Chunking, Job, allot, taped_values

_DAY_S = 86400
_SAVED_BYTES_A_SECOND = 3e6  # about 250 GB a day
# How many times a step goes over each activation, logit and byte of state, and its overhead in a layer's calls.
_ACTIVATION_SWEEPS, _LOGIT_SWEEPS, _STATE_SWEEPS, _CALLS = 8, 8, 5, 8
_ATTENTION_PRODUCTS, _MUON_PRODUCTS = 3.5, 12


@dataclass(frozen=True)
class DiskWrites:
    spill_bytes: int  # the most that is in the spill file
    daily_bytes: int  # written
    daily_tape_bytes: int  # the part of that which recomputing would save


@dataclass(frozen=True)
class StepEstimate:
    cost: Cost
    writes: DiskWrites
    resident_bytes: int  # of the frozen weights and the state


def save_interval_s(resident_bytes: int, last_save_s: float) -> float:
    """A save writes the resident state. Saves take a twentieth of the time at most, and are rarer if they are large."""
    return max(20 * last_save_s, min(1800, max(30, resident_bytes / _SAVED_BYTES_A_SECOND)))


def whole_allotment(job: Job, chunking: Chunking, room_bytes: int, spills: bool, tokens: int) -> Allotment:
    """As if one tier held all the room."""
    return allot(
        job,
        chunking,
        range(len(job.info.layers)),
        tokens,
        -(-tokens // chunking.micro_tokens),
        room_bytes,
        spills=spills,
        weights_bytes=0 if job.full else job.info.paged_bytes,
        state_bytes=job.state_bytes,
    )


def estimate_step(job: Job, chunking: Chunking, room_bytes: int, spills: bool, hardware: Hardware) -> StepEstimate:
    info, tokens, disk = job.info, job.step_tokens, hardware.disk
    own = whole_allotment(job, chunking, room_bytes, spills, tokens)
    spare = max(0, room_bytes - own.working_bytes - own.store_bytes)
    resident, frozen = min(job.state_bytes, spare), 0 if job.full else info.paged_bytes
    sweep, gradients = min(tokens, chunking.sweep_tokens), sum(job.gradient_bytes)
    layers = [layer for layer in info.layers if layer.paged_bytes]
    inputs = 4 * sweep * len(layers) * job.width
    tape = 4 * sweep * (sum(taped_values(job, layer) for layer in layers) + info.vocabulary) * spills
    # Gradients that do not fit are written for each sweep, or for each micro-batch where they cannot be held.
    batches = -(-sweep // chunking.micro_tokens)
    rewrites = (gradients - job.gradient_bytes[-1]) * (1 if own.holds_layer or not job.full else batches)
    rewrites += job.gradient_bytes[-1] * (batches + (1 if own.holds_head else batches // HEAD_BATCHES))
    spilled_tape = min(tape, max(0, inputs + tape - own.store_bytes)) * tokens / sweep
    spilled = max(0, inputs - own.store_bytes) + rewrites * max(0, 1 - own.store_bytes / max(1, gradients))
    spilled, paged_state = spilled * tokens / sweep + spilled_tape, job.state_bytes - resident

    kept = resident * info.paged_bytes // job.state_bytes if job.full else min(frozen, spare - resident)
    reads = (2 + (1 - own.taped_share) * (not own.holds_layer)) * (1 if own.holds_layer else batches) * tokens / sweep
    tile_bytes, fetched = info.read_bytes(chunking.tile_bytes), reads * (info.paged_bytes - kept) + spilled
    read_rate, write_rate = disk.rate(tile_bytes), disk.write_rate or disk.read_rate
    moving = Cost({"disk": fetched / read_rate + spilled / write_rate})
    byte_s = TILE_CALLS * hardware.cpu.call_s / tile_bytes  # that the processor spends on what moves
    card = max(hardware.cards, key=lambda card: card.flops, default=None)
    if card:
        outside = max(0, frozen + job.state_bytes - sum(hardware.rooms[1:]) + own.working_bytes)
        crossing = reads * min(outside, info.paged_bytes) + 2 * min(outside, job.state_bytes)
        moving = slowest(moving, Cost({"pcie": crossing / card.link_rate}))

    processor, load = card or hardware.cpu, Load.of(info, layers, job.longest // 2, bool(info.head.paged_bytes))
    products = (3 if job.full else 2) + 1 - own.taped_share
    flop = (
        2
        * tokens
        * (products * load.weights + _ATTENTION_PRODUCTS * load.attended + 3 * gradients / 4 * (not job.full))
    )
    values = _ACTIVATION_SWEEPS * sum(layer.matmul_inputs + layer.matmul_outputs for layer in layers)
    values += _LOGIT_SWEEPS * info.head.matmul_outputs
    calls = _CALLS * load.stock_calls * batches * tokens / sweep
    computing = Cost(
        {"compute": flop / processor.flops + 4 * tokens * values / processor.memory_rate + calls * processor.call_s}
    )
    muon = 2 * _MUON_PRODUCTS * job.width * gradients / 4 * bool(job.whole_bytes and job.full)
    updating = Cost({"compute": _STATE_SWEEPS * job.state_bytes / processor.memory_rate + muon / processor.flops})
    cost = overlapped(moving, computing + Cost({"disk": (fetched + spilled) * byte_s})) + overlapped(
        Cost({"disk": paged_state / read_rate + paged_state / write_rate}),
        updating + Cost({"disk": 2 * paged_state * byte_s}),
    )

    step_s = cost.seconds
    daily = (paged_state + spilled) / step_s + resident / max(step_s, save_interval_s(resident, resident / write_rate))
    spill_bytes = max(0, inputs + tape + gradients - own.store_bytes) if own.overflow_bytes else 0
    writes = DiskWrites(spill_bytes, int(daily * _DAY_S), int(spilled_tape / step_s * _DAY_S))
    return StepEstimate(cost, writes, resident + min(kept, frozen))
