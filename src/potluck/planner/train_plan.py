"""How a run of training is set up on a computer: its grain, and whether products spill."""

from dataclasses import dataclass

from potluck.planner import train_memory
from potluck.planner.budget import choose_tile_bytes
from potluck.planner.cost import Computer
from potluck.planner.step_cost import StepEstimate, estimate_step, whole_allotment
from potluck.planner.train_memory import Grain, Job


@dataclass(frozen=True)
class Arrangement:
    job: Job
    grain: Grain
    spills: bool  # whether products that do not fit go to disk
    step: StepEstimate


def arrange(
    job: Job, computer: Computer, recompute: bool, disk_bytes: int, earlier: Grain | None = None
) -> Arrangement:
    """`disk_bytes` are free for spilling. A run keeps its `earlier` grain, and so its rounding, if that fits."""
    shape, accelerated, write_rate = job.shape, computer.accelerated, computer.disk.write_rate
    rooms = [room - shape.fixed_bytes for room in computer.rooms]
    room_bytes = min(rooms)
    grain = train_memory.choose_grain(job, room_bytes, choose_tile_bytes(shape, room_bytes, accelerated), accelerated)
    grain = earlier if earlier and train_memory.needed_bytes(job, earlier) <= room_bytes else grain

    room_bytes = sum(rooms) - (train_memory.needed_bytes(job, grain) - train_memory.working_bytes(job, grain))
    roomy = whole_allotment(job, grain, room_bytes, False, 2 * job.step_tokens).taped_share == 1
    spills = not (recompute or accelerated or roomy or not write_rate)
    spills = (
        spills and train_memory.working_bytes(job, grain) + train_memory.coming_tape_bytes(job, grain) <= room_bytes
    )
    spills = spills and train_memory.spilling_pays(shape, computer.cpu.flops, write_rate)
    step = estimate_step(job, grain, room_bytes, spills, computer)
    if spills and step.wear.spill_bytes > disk_bytes // 2:
        spills, step = False, estimate_step(job, grain, room_bytes, False, computer)
    return Arrangement(job, grain, spills, step)
