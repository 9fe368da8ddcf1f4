"""Building a chain from a skeleton, its weights' places, and a decision on where each range of layers runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from potluck.errors import UnsupportedError, first_line
from potluck.kernels.product import CpuProduct, Product
from potluck.memory.accelerator import Accelerator
from potluck.memory.blocks import BlockStore
from potluck.memory.device_pager import LANES, DevicePager
from potluck.memory.disk import Reader
from potluck.memory.pager import Pager
from potluck.memory.tier import Tier
from potluck.model.chain import Chain
from potluck.model.experts import link_experts
from potluck.model.gates import Gates
from potluck.model.kv import KVStore
from potluck.model.paged import page
from potluck.model.skeleton import Skeleton
from potluck.model.sources import Source
from potluck.model.stage import LocalStage
from potluck.model.weights import Weights
from potluck.planner.shape import ModelShape

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Seat:
    """Where a range of layers runs."""

    layers: range
    tier: Tier  # RAM, for the CPU and for an accelerator that shares it
    accelerator: Accelerator | None = None
    dtype: torch.dtype = torch.float32
    pinned: bool = False  # whether its weights must all stay in RAM


def assemble(
    skeleton: Skeleton, sources: Mapping[str, Source], shape: ModelShape, seats: Sequence[Seat],
    ram: Tier, reader: Reader, tile_bytes: int, stand_ins: Mapping[str, Source] | None = None,
) -> tuple[Chain, list[LocalStage]]:  # fmt: skip
    """Only the small weights are read. The skeleton becomes part of the chain, and cannot be used again."""
    all_weights = []
    for seat in seats:
        device = seat.accelerator.device if seat.accelerator else CPU
        weights = Weights(Product if seat.accelerator else CpuProduct, device, seat.dtype, tile_bytes, stand_ins)
        for index in seat.layers:
            target = partial(_target, skeleton, device, seat.dtype)
            page(skeleton.layers[index], f"{skeleton.layers_name}.{index}.", sources, weights, reader, target)
        link_experts([skeleton.layers[index] for index in seat.layers], skeleton.config.hidden_size)
        all_weights.append(weights)
    # What is outside the layers runs on the CPU, but the head's matrix is the end of the last stage's cycle.
    target = partial(_target, skeleton, CPU, torch.float32)
    page(skeleton.model, "", sources, all_weights[-1], reader, target, skip=skeleton.layers)
    ram.reserve(skeleton, shape.head.fixed_bytes)

    stores = [
        _give_memory(seat, weights, shape, ram, reader, tile_bytes)
        for seat, weights in zip(seats, all_weights, strict=True)
    ]
    try:
        with torch.inference_mode():
            gates = Gates(skeleton)
    except Exception as error:
        raise skeleton.refusal(str(error) if isinstance(error, UnsupportedError) else first_line(error)) from error
    stages = [
        LocalStage(skeleton, gates, shape, seat.layers, weights, store, seat.tier, seat.accelerator)
        for seat, weights, store in zip(seats, all_weights, stores, strict=True)
    ]
    return Chain(skeleton, gates, shape, stages, ram, reader), stages


def _target(
    skeleton: Skeleton, device: torch.device, dtype: torch.dtype, name: str
) -> tuple[torch.device, torch.dtype]:
    return device, torch.float32 if skeleton.stays_float32(name, dtype) else dtype


def _give_memory(
    seat: Seat, weights: Weights, shape: ModelShape, ram: Tier, reader: Reader, tile_bytes: int
) -> KVStore:
    levels = [(seat.tier, weights.device)]
    buffers_bytes = tile_bytes  # the spill file's
    if seat.accelerator:
        shared = seat.tier is ram
        below = Pager(weights.matrices, reader, None if shared else ram)
        weights.pager = DevicePager(weights.matrices, below, seat.accelerator, seat.tier)
        buffers_bytes += LANES * tile_bytes + (below.least_bytes if shared else 0)
        levels += [] if shared else [(ram, CPU)]
    else:
        weights.pager = Pager(weights.matrices, reader, ram, seat.pinned)
        if weights.stand_ins:
            weights.stand_in_pager = Pager(list(weights.stand_ins.values()), reader, ram, pinned=True)
    seat.tier.reserve((weights, "fixed"), sum(shape.layers[index].fixed_bytes for index in seat.layers))
    ram.reserve((weights, "buffers"), buffers_bytes)
    return KVStore(BlockStore(levels, max(tile_bytes, shape.kv_bytes)))
