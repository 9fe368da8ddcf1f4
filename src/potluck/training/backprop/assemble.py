"""Building a learning chain from a skeleton, its state, and a decision on where each range of layers runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from potluck.errors import UnsupportedError
from potluck.memory.step_store import Shelf
from potluck.memory.tier import Levels, Tier
from potluck.memory.train_state import State
from potluck.model.assemble import CPU, Seat, give_pagers, page_model
from potluck.model.forward_batch import Step
from potluck.model.fused import can_fuse
from potluck.model.layer_hooks import moved
from potluck.model.meta_model import Skeleton
from potluck.model.paged import PagedLinear
from potluck.model.weight_map import Source
from potluck.planner.model_info import ModelShape
from potluck.planner.train_memory import QUEUED_TILES, Grain, Job
from potluck.progress import Progress, silent
from potluck.training.backprop.gradients import Gradients
from potluck.training.backprop.head import Head
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.parameters import Parameters
from potluck.training.backprop.pipeline import LearningChain, RemoteShare
from potluck.training.backprop.shard import Share
from potluck.training.backprop.stage import LocalLearningStage
from potluck.training.backprop.step_memory import Rooms
from potluck.training.backprop.weights import LearningWeights
from potluck.training.optim.optimizers import orthogonalise_bytes


def job_of(skeleton: Skeleton, shape: ModelShape, layout: Layout, muon: bool, longest: int, step_tokens: int) -> Job:
    gradient_bytes = [0] * (len(shape.layers) + 1)
    for one in layout.trained:
        gradient_bytes[-1 if one.layer is None else one.layer] += sum(part.size_bytes for part in one.source.parts)
    wholes = [orthogonalise_bytes(*one.source.shape[-2:]) for one in layout.trained if muon and one.is_hidden_matrix]
    full, width = any(one.paged for one in layout.trained), skeleton.config.hidden_size
    sizes = layout.state_bytes(muon), max(wholes, default=0)
    return Job(shape, width, full, longest, step_tokens, gradient_bytes, *sizes, can_fuse(skeleton))


def assemble(
    skeleton: Skeleton, sources: Mapping[str, Source], layout: Layout, state: State, job: Job, grain: Grain,
    seats: Sequence[Seat], ram: Tier, *, muon: bool, spills: bool, progress: Progress = silent,
) -> Share:  # fmt: skip
    """`sources` are those of the parameters that are not trained. The skeleton cannot be used again."""
    shelf = Shelf(state.pool, QUEUED_TILES * grain.tile_bytes)
    gradients, masters = Gradients(shelf), state if job.full else None
    placed = [
        (seat, LearningWeights(seat.levels(ram), seat.dtype, grain.tile_bytes, shelf, gradients, masters))
        for seat in seats
    ]
    gates = page_model(skeleton, {**sources, **layout.sources}, job.shape, placed, ram, state)
    for seat, weights in placed:
        # Masters are the state's to keep, so their pagers only stream.
        give_pagers(seat, weights, ram, state, grain.tile_bytes, keeping=not job.full)
        if job.full:
            weights.pager.above = weights.is_at_hand

    def levels(layer: int | None) -> Levels:
        return next(weights for seat, weights in reversed(placed) if layer is None or layer in seat.layers).levels

    parameters = Parameters(skeleton.model, layout, state, gradients, grain.tile_bytes, muon, levels)
    stages = [(seat, LocalLearningStage(gates, seat.layers, weights, parameters, shelf)) for seat, weights in placed]
    rooms = Rooms(job, grain, seats, ram, shelf, spills)
    rooms.share(job.step_tokens, -(-job.step_tokens // grain.micro_tokens), loading=True)
    progress("Loading", 0, 0)
    for loading in (parameters.load(), *(weights.pager.load() for _, weights in placed)):
        sum(loading)
    progress("Loading", 1, 1)
    for seat, stage in stages:
        if seat.layers and not seat.accelerator and job.llama_shaped:
            stage.fuse(skeleton.layers, job.width)
    return Share(skeleton, gates, seats, [stage for _, stage in stages], parameters, rooms)


def chain_of(skeleton: Skeleton, share: Share, grain: Grain, remote: RemoteShare | None = None) -> LearningChain:
    linear: Any = skeleton.model.get_output_embeddings()
    if not isinstance(linear, PagedLinear):
        raise UnsupportedError(f"potluck cannot train the {skeleton.family} family: its head is not a linear layer.")
    if remote:  # which cannot notice arguments that depend on weights trained here
        with torch.enable_grad():
            moved(share.gates.calls(Step.text(0, 0, 3), range(len(skeleton.layers))), CPU, torch.float32)
    return LearningChain(share, Head(share.gates, linear, share.stages[-1].weights, share.rooms.shelf), grain, remote)
