"""Building a training pipeline from a meta model, its state, and a decision on where each range of layers runs."""

from potluck.memory.step_store import StepStore
from potluck.memory.train_state import TrainState
from potluck.model.assemble import give_pagers, page_model
from potluck.model.meta_model import MetaModel
from potluck.model.weight_map import Sources
from potluck.model.weights import Weights
from potluck.planner.machine import Allocation
from potluck.planner.train_memory import QUEUED_TILES
from potluck.planner.train_plan import TrainPlan
from potluck.training.backprop.gradients import Gradients
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.parameters import Parameters
from potluck.training.backprop.shard import Shard
from potluck.training.backprop.stage import LocalTrainStage
from potluck.training.backprop.step_memory import StepMemory
from potluck.training.backprop.weights import TrainWeights


def assemble(
    meta: MetaModel, sources: Sources, layout: Layout, state: TrainState, plan: TrainPlan, allocation: Allocation
) -> Shard:
    """This machine's shard. `sources` are the frozen parameters. The meta model cannot be used again."""
    job, tile_bytes, ram = plan.job, plan.chunking.tile_bytes, allocation.ram
    store = StepStore(state.pool, QUEUED_TILES * tile_bytes)
    gradients = Gradients(store)
    masters = state if job.full else None
    placed = [TrainWeights(one, ram, tile_bytes, gradients, masters) for one in allocation.placements]
    hooks = page_model(meta, {**sources, **layout.sources}, job.info, placed, ram, state)
    for weights in placed:
        # The state keeps master weights resident, so their pagers only stream.
        give_pagers(weights, ram, state, keeping=not job.full)
        if job.full:
            weights.pager.above = weights.is_resident

    by_layer: dict[int | None, Weights] = {layer: one for one in placed for layer in one.placement.layers}
    by_layer[None] = placed[-1]  # what is outside the layers goes with the head
    parameters = Parameters(meta.model, layout, state, gradients, plan, by_layer)
    memory = StepMemory(plan, allocation, store)
    stages = [LocalTrainStage(hooks, weights, parameters, memory) for weights in placed]
    shard = Shard(meta, hooks, stages, parameters, memory)
    try:
        shard.persist(shard.load, shard.discard)
    except BaseException:
        shard.close()
        raise
    return shard
