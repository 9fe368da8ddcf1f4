"""Building a pipeline from a meta model, its weights' places, and a decision on where each range of layers runs."""

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from potluck.backends.cpu.matmul import CpuMatmul
from potluck.backends.generic.matmul import Matmul
from potluck.cache import file_stamp, remember
from potluck.errors import UnsupportedError, first_line
from potluck.memory.blocks import BlockStore
from potluck.memory.device_pager import LANES, DevicePager
from potluck.memory.disk import Reader
from potluck.memory.pager import Pager
from potluck.memory.preload import Preload
from potluck.memory.tier import Tier
from potluck.memory.tiles import cut
from potluck.model.experts import link_experts
from potluck.model.kv_cache import KVCache
from potluck.model.layer_hooks import LayerHooks
from potluck.model.meta_model import MetaModel
from potluck.model.paged import page
from potluck.model.pipeline import Pipeline
from potluck.model.stage import LocalStage, Stage
from potluck.model.weight_map import Source
from potluck.model.weights import Weights
from potluck.planner.decide import Plan
from potluck.planner.machine import CPU, Allocation, Placement
from potluck.planner.model_info import ModelInfo
from potluck.progress import Progress
from potluck.units import MIB

_DISK_SAMPLES = 6


def assemble(
    meta: MetaModel,
    sources: Mapping[str, Source],
    info: ModelInfo,
    allocation: Allocation,
    reader: Reader,
    self_draft: Mapping[str, Source] | None = None,
    remote: Sequence[Stage] = (),
) -> tuple[Pipeline, list[LocalStage]]:
    """Only the small weights are read. The meta model becomes part of the pipeline, and cannot be used again.

    `remote` stages come before the placements.
    """
    placements, ram, tile_bytes = allocation.placements, allocation.ram, allocation.tile_bytes
    placed = []
    for placement in placements:
        matmul = Matmul if placement.accelerator else CpuMatmul
        placed.append((placement, Weights(matmul, placement.device, placement.dtype, tile_bytes, self_draft)))
    hooks = page_model(meta, sources, info, placed, ram, reader)
    for placement, weights in placed:
        link_experts([meta.layers[index] for index in placement.layers], meta.config.hidden_size)
        give_pagers(placement, weights, ram, reader, tile_bytes)
        ram.reserve((weights, "spill"), tile_bytes)
    stores = [KVCache(BlockStore(placement.levels(ram), max(tile_bytes, info.kv_bytes))) for placement in placements]
    stages = [
        LocalStage(meta, hooks, info, placement.layers, weights, store, placement.tier, placement.accelerator)
        for (placement, weights), store in zip(placed, stores, strict=True)
    ]
    return Pipeline(meta, hooks, info, [*remote, *stages], ram, reader), stages


def page_model(
    meta: MetaModel,
    sources: Mapping[str, Source],
    info: ModelInfo,
    placed: Sequence[tuple[Placement, Weights]],
    ram: Tier,
    reader: Reader,
) -> LayerHooks:
    """Read the small weights, and give the matrices to the weights of their placements."""
    for placement, weights in placed:
        for index in placement.layers:
            target = partial(_target, meta, placement.device, placement.dtype)
            page(meta.layers[index], f"{meta.layers_name}.{index}.", sources, weights, reader, target)
        placement.tier.reserve((weights, "fixed"), sum(info.layers[index].fixed_bytes for index in placement.layers))
    # What is outside the layers runs on the CPU, but the head's matrix is the end of the last stage's cycle.
    target = partial(_target, meta, CPU, torch.float32)
    # A machine that holds only layers runs what comes before them for their arguments, and never the head.
    outside = placed[-1][1] if info.head.paged_bytes else Weights(CpuMatmul, CPU, torch.float32, MIB, None)
    page(meta.model, "", sources, outside, reader, target, skip=meta.layers)
    if not info.head.paged_bytes:
        outside.pager = Pager(outside.matrices, reader, None)
    ram.reserve(meta, info.head.fixed_bytes)
    try:
        with torch.inference_mode():
            return LayerHooks(meta)
    except Exception as error:
        raise meta.refusal(str(error) if isinstance(error, UnsupportedError) else first_line(error)) from error


def _target(meta: MetaModel, device: torch.device, dtype: torch.dtype, name: str) -> tuple[torch.device, torch.dtype]:
    return device, torch.float32 if meta.stays_float32(name, dtype) else dtype


def give_pagers(
    placement: Placement, weights: Weights, ram: Tier, reader: Reader, tile_bytes: int, keeping: bool = True
) -> None:
    """Without `keeping` they hold nothing but their buffers."""
    in_ram = keeping and (not placement.accelerator or placement.tier is not ram)
    weights.pager = below = Pager(weights.matrices, reader, ram if in_ram else None, placement.pinned)
    ring_bytes = 0 if in_ram else below.least_bytes
    staging_bytes = LANES * tile_bytes if placement.accelerator else 0
    ram.reserve((weights, "buffers"), ring_bytes + staging_bytes)
    if placement.accelerator:
        weights.pager = DevicePager(weights.matrices, below, placement.accelerator, placement.tier if keeping else None)
        placement.tier.reserve((weights, "lanes"), 0 if keeping else weights.pager.least_bytes)
    elif weights.self_draft:
        weights.self_draft_pager = Pager(list(weights.self_draft.values()), reader, ram, pinned=True)


def choose_read_mode(reader: Reader, sources: Mapping[str, Source], info: ModelInfo, plan: Plan) -> None:
    """If weights will stream from the disk, let the reader race its ways, on tiles from all over the checkpoint."""
    if info.paged_bytes > plan.hardware.cpu.room_bytes:
        parts = {part: None for source in sources.values() if len(source.shape) > 1 for part in source.parts}
        large = sorted(parts, key=lambda part: (bool(part.recipe), -part.size_bytes))[:_DISK_SAMPLES]
        samples = [cut([part], plan.tile_bytes).tiles[0].stored for part in large]
        files = [(sample.path, file_stamp(sample.path.stat()), sample.size_bytes) for sample in samples]
        key = repr(("direct reads are faster", platform.node(), files))
        reader.direct = remember("rates", key, lambda: reader.choose_mode(samples))


def load_weights(stages: Sequence[LocalStage], progress: Progress, preload: Preload | None = None) -> None:
    """Read the resident weights, but for those that `preload` has."""
    pagers = [pager for stage in stages for pager in stage.weights.pagers if isinstance(pager, Pager)]
    if preload:
        for pager in pagers:
            pager.adopt(preload)
        preload.discard()
    done, total = 0, sum(stage.resident_bytes() for stage in stages)
    for stage in stages:
        for size in stage.load():
            done += size
            progress("Loading", min(done, total - 1), total)
    progress("Loading", 1, 1)
    if preload:
        preload.remember([slab for pager in pagers for slab in pager.resident_slabs()])


def residency_of(stages: Sequence[LocalStage]) -> dict[str, int]:
    """The bytes of weights in each place, the fastest first."""
    places: Counter[str] = Counter()
    for stage in stages:
        for homes in stage.homes().values():
            places.update({name or kind.replace("ram", "RAM"): size for (kind, name), size in homes.items()})
    order = sorted(places, key=lambda place: (place == "disk", place == "RAM"))
    return {place: places[place] for place in order if places[place]}
