"""Building a chain from a skeleton, its weights' places, and a decision on where each range of layers runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.cpu.matmul import CpuProduct
from potluck.backends.generic.matmul import Product
from potluck.errors import UnsupportedError, first_line
from potluck.memory.blocks import BlockStore
from potluck.memory.device_pager import LANES, DevicePager
from potluck.memory.disk import Reader
from potluck.memory.pager import Pager
from potluck.memory.tier import Levels, Tier
from potluck.model.experts import link_experts
from potluck.model.kv_cache import KVStore
from potluck.model.layer_hooks import Gates
from potluck.model.meta_model import Skeleton
from potluck.model.paged import page
from potluck.model.pipeline import Chain
from potluck.model.stage import LocalStage, Stage
from potluck.model.weight_map import Source
from potluck.model.weights import Weights
from potluck.planner.model_info import ModelShape
from potluck.units import MIB

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Seat:
    """Where a range of layers runs."""

    layers: range
    tier: Tier  # RAM, for the CPU and for an accelerator that shares it
    accelerator: Accelerator | None = None
    dtype: torch.dtype = torch.float32
    pinned: bool = False  # whether its weights must all stay in RAM

    @property
    def device(self) -> torch.device:
        return self.accelerator.device if self.accelerator else CPU

    def levels(self, ram: Tier) -> Levels:
        return ((self.tier, self.device),) if self.tier is ram else ((self.tier, self.device), (ram, CPU))


def assemble(
    skeleton: Skeleton, sources: Mapping[str, Source], shape: ModelShape, seats: Sequence[Seat],
    ram: Tier, reader: Reader, tile_bytes: int, stand_ins: Mapping[str, Source] | None = None,
    remote: Sequence[Stage] = (),
) -> tuple[Chain, list[LocalStage]]:  # fmt: skip
    """Only the small weights are read. The skeleton becomes part of the chain, and cannot be used again.

    `remote` stages come before the seats.
    """
    placed = [
        (seat, Weights(Product if seat.accelerator else CpuProduct, seat.device, seat.dtype, tile_bytes, stand_ins))
        for seat in seats
    ]
    gates = page_model(skeleton, sources, shape, placed, ram, reader)
    for seat, weights in placed:
        link_experts([skeleton.layers[index] for index in seat.layers], skeleton.config.hidden_size)
        give_pagers(seat, weights, ram, reader, tile_bytes)
        ram.reserve((weights, "spill"), tile_bytes)
    stores = [KVStore(BlockStore(seat.levels(ram), max(tile_bytes, shape.kv_bytes))) for seat in seats]
    stages = [
        LocalStage(skeleton, gates, shape, seat.layers, weights, store, seat.tier, seat.accelerator)
        for (seat, weights), store in zip(placed, stores, strict=True)
    ]
    return Chain(skeleton, gates, shape, [*remote, *stages], ram, reader), stages


def page_model(
    skeleton: Skeleton, sources: Mapping[str, Source], shape: ModelShape, placed: Sequence[tuple[Seat, Weights]],
    ram: Tier, reader: Reader,
) -> Gates:  # fmt: skip
    """Read the small weights, and give the matrices to the weights of their seats."""
    for seat, weights in placed:
        for index in seat.layers:
            target = partial(_target, skeleton, seat.device, seat.dtype)
            page(skeleton.layers[index], f"{skeleton.layers_name}.{index}.", sources, weights, reader, target)
        seat.tier.reserve((weights, "fixed"), sum(shape.layers[index].fixed_bytes for index in seat.layers))
    # What is outside the layers runs on the CPU, but the head's matrix is the end of the last stage's cycle.
    target = partial(_target, skeleton, CPU, torch.float32)
    # A machine that holds only layers runs what comes before them for their arguments, and never the head.
    outside = placed[-1][1] if shape.head.paged_bytes else Weights(CpuProduct, CPU, torch.float32, MIB, None)
    page(skeleton.model, "", sources, outside, reader, target, skip=skeleton.layers)
    if not shape.head.paged_bytes:
        outside.pager = Pager(outside.matrices, reader, None)
    ram.reserve(skeleton, shape.head.fixed_bytes)
    try:
        with torch.inference_mode():
            return Gates(skeleton)
    except Exception as error:
        raise skeleton.refusal(str(error) if isinstance(error, UnsupportedError) else first_line(error)) from error


def _target(
    skeleton: Skeleton, device: torch.device, dtype: torch.dtype, name: str
) -> tuple[torch.device, torch.dtype]:
    return device, torch.float32 if skeleton.stays_float32(name, dtype) else dtype


def give_pagers(seat: Seat, weights: Weights, ram: Tier, reader: Reader, tile_bytes: int, keeping: bool = True) -> None:
    """Without `keeping` they hold nothing but their buffers."""
    in_ram = keeping and (not seat.accelerator or seat.tier is not ram)
    weights.pager = below = Pager(weights.matrices, reader, ram if in_ram else None, seat.pinned)
    ram.reserve(
        (weights, "buffers"), (0 if in_ram else below.least_bytes) + LANES * tile_bytes * bool(seat.accelerator)
    )
    if seat.accelerator:
        weights.pager = DevicePager(weights.matrices, below, seat.accelerator, seat.tier if keeping else None)
        seat.tier.reserve((weights, "lanes"), 0 if keeping else weights.pager.least_bytes)
    elif weights.stand_ins:
        weights.stand_in_pager = Pager(list(weights.stand_ins.values()), reader, ram, pinned=True)
