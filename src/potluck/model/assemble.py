"""Building a pipeline from a meta model, its weights' places, and a decision on where each range of layers runs."""

import contextlib
import platform
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from potluck.backends.backend import in_ram
from potluck.cache import file_stamp, remember
from potluck.errors import UnsupportedError, first_line
from potluck.memory.device_pager import DevicePager
from potluck.memory.disk import Reader
from potluck.memory.lanes import LANES
from potluck.memory.pager import Pager
from potluck.memory.preload import Preload
from potluck.memory.tier import Tier
from potluck.memory.tiles import Matrix, cut
from potluck.model.card.experts import share_experts
from potluck.model.card.stage import CardStage
from potluck.model.experts import link_experts
from potluck.model.layer_hooks import LayerHooks
from potluck.model.meta_model import MetaModel
from potluck.model.paged import page
from potluck.model.pipeline import Pipeline
from potluck.model.stage import LocalStage, Stage
from potluck.model.weight_map import Sources
from potluck.model.weights import TileSource, Weights
from potluck.planner.machine import Allocation, Placement
from potluck.planner.model_info import ModelInfo
from potluck.planner.plan import Plan
from potluck.progress import Progress
from potluck.units import MIB

_DISK_SAMPLES = 6


def assemble(
    meta: MetaModel,
    sources: Sources,
    info: ModelInfo,
    allocation: Allocation,
    reader: Reader,
    self_draft: Sources | None = None,
    remote: Sequence[Stage] = (),
) -> tuple[Pipeline, list[LocalStage]]:
    """Only the small weights are read. The meta model becomes part of the pipeline, and cannot be used again.

    `remote` stages come before the placements.
    """
    ram = allocation.ram
    placed = [Weights(placement, ram, allocation.tile_bytes, self_draft) for placement in allocation.placements]
    hooks = page_model(meta, sources, info, placed, ram, reader)
    for weights in placed:
        layers = [meta.layers[index] for index in weights.placement.layers]
        give_pagers(weights, ram, reader)
        if weights.placement.accelerator:
            share_experts(layers, weights, _below(weights, ram))
        else:
            link_experts(layers, meta.config.hidden_size)
        ram.reserve((weights, "spill"), weights.tile_bytes)
    stages = [(CardStage if one.placement.accelerator else LocalStage)(meta, hooks, info, one) for one in placed]
    return Pipeline(meta, hooks, info, [*remote, *stages], ram, reader), stages


def page_model(
    meta: MetaModel, sources: Sources, info: ModelInfo, placed: Sequence[Weights], ram: Tier, reader: Reader
) -> LayerHooks:
    """Read the small weights, and give the matrices to the weights of their placements."""
    for weights in placed:
        layers = weights.placement.layers
        for index in layers:
            page(meta, meta.layers[index], meta.layer_prefix(index), sources, weights, reader)
        fixed_bytes = sum(info.layers[index].fixed_bytes for index in layers)
        taken_bytes = sum(_unpaged_bytes(meta.layers[index]) for index in layers)
        weights.placement.tier.reserve((weights, "fixed"), fixed_bytes, taken_bytes)
    # What is outside the layers runs on the CPU, but the head's matrix is the end of the last stage's cycle.
    # A machine that holds only layers runs what comes before them for their arguments, and never the head.
    outside = placed[-1] if info.head.paged_bytes else Weights(Placement(range(0), ram), ram, MIB)
    page(meta, meta.model, "", sources, outside, reader)
    if not info.head.paged_bytes:
        outside.pager = Pager(outside.matrices, reader, None)
    ram.reserve(meta, info.head.fixed_bytes)
    try:
        with torch.inference_mode():
            return LayerHooks(meta)
    except Exception as error:
        raise meta.refusal(str(error) if isinstance(error, UnsupportedError) else first_line(error)) from error


def _unpaged_bytes(layer: torch.nn.Module) -> int:
    """A paged weight's placeholder has a shape, and storage for one value."""
    return sum(weight.untyped_storage().nbytes() for weight in layer.parameters() if in_ram(weight.device))


def give_pagers(weights: Weights, ram: Tier, reader: Reader, keeping: bool = True) -> None:
    """Without `keeping` they hold nothing but their buffers."""
    placement = weights.placement
    if weights.self_draft:
        weights.self_draft_pager = _pinned_pager(list(weights.self_draft.values()), placement, reader)
    if placement.pinned:
        weights.pager = _pinned_pager(weights.matrices, placement, reader)
        return
    in_ram = keeping and (not placement.accelerator or placement.tier is not ram)
    weights.pager = below = Pager(weights.matrices, reader, ram if in_ram else None)
    ring_bytes = 0 if in_ram else below.least_bytes
    staging_bytes = LANES * weights.tile_bytes if placement.accelerator else 0
    ram.reserve((weights, "buffers"), ring_bytes + staging_bytes)
    if placement.accelerator:
        weights.pager = DevicePager(weights.matrices, below, placement.accelerator, placement.tier if keeping else None)
        placement.tier.reserve((weights, "lanes"), 0 if keeping else weights.pager.least_bytes)


def _pinned_pager(matrices: Sequence[Matrix], placement: Placement, reader: Reader) -> TileSource:
    """On a card it needs no room in RAM: it is loaded first, and then frees its buffers."""
    if not placement.accelerator:
        return Pager(matrices, reader, placement.tier, pinned=True)
    return DevicePager(matrices, Pager(matrices, reader, None), placement.accelerator, placement.tier, pinned=True)


def _below(weights: Weights, ram: Tier) -> Weights:
    """A card's weights as the CPU reads them, from RAM and the disk."""
    host = Weights(Placement(weights.placement.layers, ram), ram, weights.tile_bytes)
    *self_draft, host.pager = [pager.below for pager in weights.pagers if isinstance(pager, DevicePager)]
    host.self_draft, host.self_draft_pager = weights.self_draft, next(iter(self_draft), None)
    return host


def choose_read_mode(reader: Reader, sources: Sources, info: ModelInfo, plan: Plan) -> None:
    """If weights will stream from the disk, let the reader race its ways, on tiles from all over the checkpoint."""
    if info.paged_bytes > plan.hardware.cpu.room_bytes:
        parts = {part: None for source in sources.values() if len(source.shape) > 1 for part in source.parts}
        large = sorted(parts, key=lambda part: (bool(part.recipe), -part.size_bytes))[:_DISK_SAMPLES]
        samples = [cut([part], plan.tile_bytes).tiles[0].stored for part in large]
        files = [(sample.path, file_stamp(sample.path), sample.size_bytes) for sample in samples]
        key = repr(("direct reads are faster", platform.node(), files))
        reader.direct = remember("rates", key, lambda: reader.choose_mode(samples))


def load_weights(
    stages: Sequence[LocalStage], progress: Progress, preload: Preload | None = None, most_bytes: int | None = None
) -> bool:
    """Read the resident weights, but for those that `preload` has. Return False if `most_bytes` cut that short."""
    pagers = [pager for stage in stages for pager in stage.weights.pagers]
    in_ram = [pager for pager in pagers if isinstance(pager, Pager)]
    for pager in in_ram:
        pager.experts.recall_use()
    if preload:
        for pager in in_ram:
            pager.adopt(preload)
        preload.discard()
    done, total = 0, sum(tile.stored.size_bytes for pager in pagers for tile in pager.homes())
    total = total if most_bytes is None else min(total, most_bytes)

    def is_enough(size_bytes: int) -> bool:
        nonlocal done
        done += size_bytes
        progress("Loading", min(done, total - 1), total)
        return most_bytes is not None and done >= most_bytes

    is_loaded = _load_until(stages, is_enough)
    progress("Loading", 1, 1)
    if preload:
        preload.remember([slab for pager in in_ram for slab in pager.resident_slabs()])
    return is_loaded


def resume_loading(stages: Sequence[LocalStage], must_stop: Callable[[], bool]) -> bool:
    """Read more of the resident weights, between two passes. Return whether they are all there."""
    return _load_until(stages, lambda size_bytes: must_stop())


def _load_until(stages: Sequence[LocalStage], is_enough: Callable[[int], bool]) -> bool:
    for stage in stages:
        with contextlib.ExitStack() as unfinished:
            for pager in stage.weights.pagers:
                unfinished.callback(pager.reset)
            if any(map(is_enough, stage.load())):
                return False
            unfinished.pop_all()
    return True


def residency_of(stages: Sequence[LocalStage]) -> dict[str, int]:
    """The bytes of weights in each place, the fastest first."""
    places: Counter[str] = Counter()
    for stage in stages:
        for homes in stage.homes().values():
            places.update({name or kind.replace("ram", "RAM"): size for (kind, name), size in homes.items()})
    order = sorted(places, key=lambda place: (place == "disk", place == "RAM"))
    return {place: places[place] for place in order if places[place]}
