"""Building a training pipeline from a meta model, its state, and a decision on where each range of layers runs."""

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
    muon: bool,
) -> Shard:
    """`sources` are those of the parameters that are not trained. The meta model cannot be used again."""
    job, chunking, placements, ram = plan.job, plan.chunking, allocation.placements, allocation.ram
    store = StepStore(state.pool, QUEUED_TILES * chunking.tile_bytes)
    gradients, masters = Gradients(store), state if job.full else None
    placed = [
        (
            placement,
            TrainWeights(placement.levels(ram), placement.dtype, chunking.tile_bytes, store, gradients, masters),
        )
        for placement in placements
    ]
    hooks = page_model(meta, {**sources, **layout.sources}, job.info, placed, ram, state)
    for placement, weights in placed:
        # Masters are the state's to keep, so their pagers only stream.
        give_pagers(placement, weights, ram, state, chunking.tile_bytes, keeping=not job.full)
        if job.full:
            weights.pager.above = weights.is_at_hand

    def levels(layer: int | None) -> Levels:
        return next(
            weights for placement, weights in reversed(placed) if layer is None or layer in placement.layers
        ).levels

    parameters = Parameters(meta.model, layout, state, gradients, chunking.tile_bytes, muon, levels)
    stages = [
        (placement, LocalTrainStage(hooks, placement.layers, weights, parameters, store))
        for placement, weights in placed
    ]
    memory = StepMemory(job, chunking, placements, ram, store, plan.spills)
    memory.share(job.step_tokens, -(-job.step_tokens // chunking.micro_tokens), loading=True)
    for loading in (parameters.load(), *(weights.pager.load() for _, weights in placed)):
        sum(loading)
    for placement, stage in stages:
        if placement.layers and not placement.accelerator and job.llama_shaped:
            stage.fuse(meta.layers, job.width)
    return Shard(meta, hooks, placements, [stage for _, stage in stages], parameters, memory)


def pipeline_of(
    meta: MetaModel, shard: Shard, chunking: Chunking, remote: RemoteShard | None = None
) -> TrainingPipeline:
    linear: Any = meta.model.get_output_embeddings()
    if not isinstance(linear, PagedLinear):
        raise UnsupportedError(f"potluck cannot train the {meta.family} family: its head is not a linear layer.")
    if remote:  # which cannot notice arguments that depend on weights trained here
        with torch.enable_grad():
            moved(shard.hooks.calls(ForwardBatch.text(0, 0, 3), range(len(meta.layers))), CPU, torch.float32)
    return TrainingPipeline(
        shard, Head(shard.hooks, linear, shard.stages[-1].weights, shard.memory.store), chunking, remote
    )
