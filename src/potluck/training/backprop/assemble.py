"""Building a training pipeline from a meta model, its state, and a decision on where each range of layers runs."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from potluck.errors import UnsupportedError
from potluck.memory.step_store import StepStore
from potluck.memory.tier import Levels
from potluck.memory.train_state import TrainState
from potluck.model.assemble import give_pagers, page_model
from potluck.model.forward_batch import ForwardBatch
from potluck.model.layer_hooks import moved
from potluck.model.meta_model import MetaModel
from potluck.model.paged import PagedLinear
from potluck.model.weight_map import Source
from potluck.planner.machine import CPU, Allocation
from potluck.planner.train_memory import QUEUED_TILES, Chunking
from potluck.planner.train_plan import TrainPlan
from potluck.training.backprop.gradients import Gradients
from potluck.training.backprop.head import Head
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.parameters import Parameters
from potluck.training.backprop.pipeline import RemoteShard, TrainingPipeline
from potluck.training.backprop.shard import Shard
from potluck.training.backprop.stage import LocalTrainStage
from potluck.training.backprop.step_memory import StepMemory
from potluck.training.backprop.weights import TrainWeights


def assemble(
    meta: MetaModel,
    sources: Mapping[str, Source],
    layout: Layout,
    state: TrainState,
    plan: TrainPlan,
    allocation: Allocation,
) -> Shard:
    """This machine's shard. `sources` are the frozen parameters. The meta model cannot be used again."""
    job, tile_bytes, ram = plan.job, plan.chunking.tile_bytes, allocation.ram
    store = StepStore(state.pool, QUEUED_TILES * tile_bytes)
    gradients = Gradients(store)
    masters = state if job.full else None
    placed = [(one, TrainWeights(one, ram, tile_bytes, gradients, masters)) for one in allocation.placements]
    hooks = page_model(meta, {**sources, **layout.sources}, job.info, placed, ram, state)
    for placement, weights in placed:
        # The state keeps master weights resident, so their pagers only stream.
        give_pagers(placement, weights, ram, state, tile_bytes, keeping=not job.full)
        if job.full:
            weights.pager.above = weights.is_resident

    levels: dict[int | None, Levels] = {layer: weights.levels for one, weights in placed for layer in one.layers}
    levels[None] = placed[-1][1].levels  # what is outside the layers goes with the head
    parameters = Parameters(meta.model, layout, state, gradients, plan, levels)
    memory = StepMemory(plan, allocation, store)
    memory.allot(job.step_tokens, math.ceil(job.step_tokens / plan.chunking.micro_tokens), loading=True)
    parameters.load()
    for _, weights in placed:
        sum(weights.pager.load())  # runs the generator, which yields its progress
    stages = [LocalTrainStage(hooks, placement, weights, parameters) for placement, weights in placed]
    for stage in stages:
        if stage.layers and not stage.placement.accelerator and job.info.fused:
            stage.fuse(meta.layers, job.width)
    return Shard(meta, hooks, stages, parameters, memory)


def pipeline_of(meta: MetaModel, shard: Shard, chunking: Chunking, remote: RemoteShard | None) -> TrainingPipeline:
    linear: Any = meta.model.get_output_embeddings()
    if not isinstance(linear, PagedLinear):
        raise UnsupportedError(f"potluck cannot train the {meta.family} family: its head is not a linear layer.")
    if remote:  # members cannot tell that a layer's arguments depend on weights trained here, so check it now
        with torch.enable_grad():
            moved(shard.hooks.calls(ForwardBatch.text(0, 0, 3), range(len(meta.layers))), CPU, torch.float32)
    return TrainingPipeline(shard, Head(shard.hooks, linear, shard.stages[-1].weights), chunking, remote)
