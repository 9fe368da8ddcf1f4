"""Putting a model in training on this machine: its budget, how its work is cut, and what that costs the disk."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from potluck.backends.cpu.fused_ops_train import compile_train_kernels
from potluck.backends.cpu.matmul import compile_exact_kernels
from potluck.errors import BudgetError, PotluckError
from potluck.formats import BF16, F32, Format
from potluck.memory.spill import spill_folder
from potluck.memory.train_state import TrainState
from potluck.model.assemble import Placement
from potluck.model.files import ModelFiles
from potluck.model.fused import can_fuse
from potluck.model.machine import Machine
from potluck.model.weight_map import Source
from potluck.planner import train_memory
from potluck.planner import train_plan as arranging
from potluck.planner.measure_disk import measure_disk
from potluck.planner.model_info import ModelInfo
from potluck.planner.placement import Workload
from potluck.planner.train_memory import Chunking, Job
from potluck.planner.train_plan import TrainPlan
from potluck.progress import Progress
from potluck.training.backprop.assemble import assemble, job_of
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.shard import Shard
from potluck.training.folder import STATE_FILES
from potluck.training.options import Options
from potluck.units import format_size


def compile_for(files: ModelFiles, options: Options) -> None:
    for format in [F32] if options.full else files.formats_in_use(options.quant):
        compile_exact_kernels(format)
    if can_fuse(files.meta):
        compile_train_kernels()


def job_for(files: ModelFiles, layout: Layout, options: Options, longest: int, step_tokens: int) -> Job:
    info = files.info(None, F32) if options.full else files.info(options.quant)
    return job_of(files.meta, info, layout, options.muon, longest, step_tokens)


def format_for(files: ModelFiles, options: Options) -> Format:
    return F32 if options.full else files.format_of(options.quant)


def plan_training(
    machine: Machine, files: ModelFiles, layout: Layout, options: Options, longest: int, step_tokens: int,
    earlier: Chunking | None,
) -> TrainPlan:  # fmt: skip
    """Refuse a budget that is too small. A run keeps its `earlier` chunking, and so its rounding, if that fits."""
    compile_for(files, options)
    info = (job := job_for(files, layout, options, longest, step_tokens)).info
    machine.settle(replace(info, head=replace(info.head, paged_bytes=info.head.paged_bytes + job.state_bytes)))
    try:
        machine.check(info, train_memory.needed_bytes(job, train_memory.least_chunking(job)))
    except BudgetError as error:
        if longest * train_memory.token_bytes(job) < error.needed_bytes // 10:
            raise
        message = f"{error} A lower --seq-len needs less: the longest example has {longest:,} tokens."
        raise BudgetError(message, error.needed_bytes) from None
    hardware = machine.hardware(format_for(files, options), files.formats[0], training=True)
    return arranging.plan_training(job, hardware, options.recompute, free_bytes(spill_folder()), earlier)


def open_state(layout: Layout, chunking: Chunking, in_place: bool = False) -> TrainState:
    spare = layout.path.with_name(next(name for name in STATE_FILES if name != layout.path.name))
    return TrainState(layout.path, layout.path if in_place else spare, train_memory.QUEUED_TILES * chunking.tile_bytes)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_existing(path)).free


def check_disk(out: Path, out_bytes: int, spill_bytes: int, option: str = "--out") -> None:
    shared = _existing(out).stat().st_dev == _existing(spill_folder()).stat().st_dev
    needs = [(out, out_bytes + spill_bytes * shared, option), (spill_folder(), spill_bytes, "POTLUCK_CACHE")]
    for path, size_bytes, setting in needs:
        if size_bytes > (free := free_bytes(path)):
            raise PotluckError(
                f"this needs {format_size(size_bytes)} more on the disk of {path}, which has {format_size(free)} free. "
                f"Free some space, or put {setting} on another disk."
            )


def open_shard(
    machine: Machine, files: ModelFiles, sources: Mapping[str, Source], layout: Layout, state: TrainState,
    plan: TrainPlan, muon: bool, progress: Progress, messages_bytes: int = 0,
) -> Shard:  # fmt: skip
    job = plan.job
    seating = machine.plan(
        _with_state(job),
        files.layers,
        files.formats[0],
        Workload(job.step_tokens, 0),
        0,
        lambda _: measure_disk().read_rate,
    )
    placements = [replace(placement, dtype=_dtype(placement, files.formats[0])) for placement in seating.placements]
    seating.ram.reserve("messages", messages_bytes)
    return assemble(
        files.meta, sources, layout, state, job, plan.chunking, placements, seating.ram,
        muon=muon, spills=plan.spills, progress=progress,
    )  # fmt: skip


def _with_state(job: Job) -> ModelInfo:
    """Layers are spread over cards by all that they would keep there: gradients and moments too."""
    sizes = zip(job.info.layers, job.gradient_bytes, strict=False)
    return replace(job.info, layers=tuple(replace(one, paged_bytes=one.paged_bytes + 3 * size) for one, size in sizes))


def _dtype(placement: Placement, format: Format) -> torch.dtype:
    """Without bf16, a model that was made in it gets float32, as it may overflow float16."""
    if not placement.accelerator:
        return torch.float32
    if placement.accelerator.has_bf16:
        return torch.bfloat16
    return torch.float32 if format == BF16 or format.quantised else torch.float16


def _existing(path: Path) -> Path:
    return next(one for one in (path.absolute(), *path.absolute().parents) if one.exists())
