"""Putting a model in training on this machine: its budget, how its work is cut, and what that costs the disk."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from potluck.backends.cpu.fused_ops_train import compile_slope_kernels
from potluck.backends.cpu.matmul import compile_exact_kernels
from potluck.errors import BudgetError, PotluckError
from potluck.formats import BF16, F32, Format
from potluck.memory.spill import spill_folder
from potluck.memory.train_state import State
from potluck.model.assemble import Seat
from potluck.model.files import ModelFiles
from potluck.model.fused import can_fuse
from potluck.model.machine import Machine
from potluck.model.weight_map import Source
from potluck.planner import train_memory
from potluck.planner import train_plan as arranging
from potluck.planner.measure_disk import measure_disk
from potluck.planner.model_info import ModelShape
from potluck.planner.placement import Workload
from potluck.planner.train_memory import Grain, Job
from potluck.planner.train_plan import Arrangement
from potluck.progress import Progress
from potluck.training.backprop.assemble import assemble, job_of
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.shard import Share
from potluck.training.folder import STATE_FILES
from potluck.training.options import Options
from potluck.units import format_size


def compile_for(files: ModelFiles, options: Options) -> None:
    for format in [F32] if options.full else files.formats_in_use(options.quant):
        compile_exact_kernels(format)
    if can_fuse(files.skeleton):
        compile_slope_kernels()


def job_for(files: ModelFiles, layout: Layout, options: Options, longest: int, step_tokens: int) -> Job:
    shape = files.shape(None, F32) if options.full else files.shape(options.quant)
    return job_of(files.skeleton, shape, layout, options.muon, longest, step_tokens)


def format_for(files: ModelFiles, options: Options) -> Format:
    return F32 if options.full else files.format_of(options.quant)


def arrange(
    machine: Machine, files: ModelFiles, layout: Layout, options: Options, longest: int, step_tokens: int,
    earlier: Grain | None,
) -> Arrangement:  # fmt: skip
    """Refuse a budget that is too small. A run keeps its `earlier` grain, and so its rounding, if that fits."""
    compile_for(files, options)
    shape = (job := job_for(files, layout, options, longest, step_tokens)).shape
    machine.settle(replace(shape, head=replace(shape.head, paged_bytes=shape.head.paged_bytes + job.state_bytes)))
    try:
        machine.check(shape, train_memory.needed_bytes(job, train_memory.least_grain(job)))
    except BudgetError as error:
        if longest * train_memory.token_bytes(job) < error.needed_bytes // 10:
            raise
        message = f"{error} A lower --seq-len needs less: the longest example has {longest:,} tokens."
        raise BudgetError(message, error.needed_bytes) from None
    computer = machine.computer(format_for(files, options), files.formats[0], training=True)
    return arranging.arrange(job, computer, options.recompute, free_bytes(spill_folder()), earlier)


def open_state(layout: Layout, grain: Grain, in_place: bool = False) -> State:
    spare = layout.path.with_name(next(name for name in STATE_FILES if name != layout.path.name))
    return State(layout.path, layout.path if in_place else spare, train_memory.QUEUED_TILES * grain.tile_bytes)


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


def open_share(
    machine: Machine, files: ModelFiles, sources: Mapping[str, Source], layout: Layout, state: State,
    arrangement: Arrangement, muon: bool, progress: Progress, messages_bytes: int = 0,
) -> Share:  # fmt: skip
    job = arrangement.job
    plan = machine.plan(
        _with_state(job),
        files.layers,
        files.formats[0],
        Workload(job.step_tokens, 0),
        0,
        lambda _: measure_disk().read_rate,
    )
    seats = [replace(seat, dtype=_dtype(seat, files.formats[0])) for seat in plan.seats]
    plan.ram.reserve("messages", messages_bytes)
    return assemble(
        files.skeleton, sources, layout, state, job, arrangement.grain, seats, plan.ram,
        muon=muon, spills=arrangement.spills, progress=progress,
    )  # fmt: skip


def _with_state(job: Job) -> ModelShape:
    """Layers are spread over cards by all that they would keep there: gradients and moments too."""
    sizes = zip(job.shape.layers, job.gradient_bytes, strict=False)
    return replace(job.shape, layers=tuple(replace(one, paged_bytes=one.paged_bytes + 3 * size) for one, size in sizes))


def _dtype(seat: Seat, format: Format) -> torch.dtype:
    """Without bf16, a model that was made in it gets float32, as it may overflow float16."""
    if not seat.accelerator:
        return torch.float32
    if seat.accelerator.has_bf16:
        return torch.bfloat16
    return torch.float32 if format == BF16 or format.quantised else torch.float16


def _existing(path: Path) -> Path:
    return next(one for one in (path.absolute(), *path.absolute().parents) if one.exists())
