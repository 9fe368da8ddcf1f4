"""How a run of training is set up on a computer: its chunking, and whether products spill."""

from dataclasses import dataclass

from potluck.planner import train_memory
from potluck.planner.budget import choose_tile_bytes
from potluck.planner.cost import Hardware
from potluck.planner.step_cost import StepEstimate, estimate_step, whole_allotment
from potluck.planner.train_memory import Chunking, Job


@dataclass(frozen=True)
class TrainPlan:
    job: Job
    chunking: Chunking
    spills: bool  # whether products that do not fit go to disk
    step: StepEstimate


def plan_training(
    job: Job, hardware: Hardware, recompute: bool, disk_bytes: int, earlier: Chunking | None = None
) -> TrainPlan:
    """`disk_bytes` are free for spilling. A run keeps its `earlier` chunking, and so its rounding, if that fits."""
    info, accelerated, write_rate = job.info, hardware.accelerated, hardware.disk.write_rate
    rooms = [room - info.fixed_bytes for room in hardware.rooms]
    room_bytes = min(rooms)
    chunking = train_memory.choose_chunking(
        job, room_bytes, choose_tile_bytes(info, room_bytes, accelerated), accelerated
    )
    chunking = earlier if earlier and train_memory.needed_bytes(job, earlier) <= room_bytes else chunking

    room_bytes = sum(rooms) - (train_memory.needed_bytes(job, chunking) - train_memory.working_bytes(job, chunking))
    roomy = whole_allotment(job, chunking, room_bytes, False, 2 * job.step_tokens).taped_share == 1
    spills = not (recompute or accelerated or roomy or not write_rate)
    spills = (
        spills
        and train_memory.working_bytes(job, chunking) + train_memory.coming_tape_bytes(job, chunking) <= room_bytes
    )
    spills = spills and train_memory.spilling_pays(info, hardware.cpu.flops, write_rate)
    step = estimate_step(job, chunking, room_bytes, spills, hardware)
    if spills and step.writes.spill_bytes > disk_bytes // 2:
        spills, step = False, estimate_step(job, chunking, room_bytes, False, hardware)
    return TrainPlan(job, chunking, spills, step)
