"""This machine as potluck may use it: its budgets, its rates, and the memory that a plan is given."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.backend import Backend
from potluck.backends.cpu.backend import HOST
from potluck.backends.cpu.loader import compiler_bytes
from potluck.backends.discovery import find_accelerators
from potluck.backends.generic.quantise import dtype_of
from potluck.errors import BudgetError
from potluck.formats import BF16, Format
from potluck.memory import process
from potluck.memory.preload import Preload
from potluck.memory.tier import Levels, Tier
from potluck.options import Resources
from potluck.planner import budget
from potluck.planner.cost import Hardware, Processor
from potluck.planner.decide import Draft, Plan, Workload, decide
from potluck.planner.measure import measure_card, measure_cpu
from potluck.planner.measure_disk import USUAL_DISK, measure_disk
from potluck.planner.model_info import ModelInfo
from potluck.units import GIB, MIB, format_size, round_up

CPU = torch.device("cpu")
_SHARE_OF_FREE = 0.92  # a default budget leaves the rest for other programs, and for fragmentation
_UNMEASURED = Processor(0, memory_rate=2e10, flops=1e11, link_rate=USUAL_DISK.read_rate)


@dataclass(frozen=True)
class Placement:
    """Where a range of layers runs."""

    layers: range
    tier: Tier  # RAM, for the CPU and for an accelerator that shares it
    accelerator: Accelerator | None = None
    dtype: torch.dtype = torch.float32
    pinned: bool = False  # whether its weights must all stay in RAM

    @property
    def backend(self) -> Backend:
        return self.accelerator or HOST

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def levels(self, ram: Tier) -> Levels:
        return ((self.tier, self.device),) if self.tier is ram else ((self.tier, self.device), (ram, CPU))


@dataclass(frozen=True)
class Allocation:
    """A plan with its real devices and tiers."""

    placements: Sequence[Placement]
    ram: Tier
    tile_bytes: int


class Machine:
    def __init__(self, resources: Resources, preload: Preload | None = None) -> None:
        self._resources = resources
        self.preload = preload or Preload()  # its memory will hold weights, so it is not counted as used
        self.reserved_bytes = 0  # of the budget, for work other than the model's
        self._earlier_peak_bytes = 0 if resources.own_process else process.peak_resident_bytes()
        process.drop_library_code()  # so that starting up does not set the smallest budget
        if resources.threads:
            torch.set_num_threads(resources.threads)
        self._cards = self._budget_cards(find_accelerators(resources.device))
        available = process.resident_bytes() + int(process.available_bytes() * _SHARE_OF_FREE)
        self.ram_bytes = available if resources.ram_bytes is None else resources.ram_bytes
        if self.ram_bytes > available / _SHARE_OF_FREE + 256 * MIB:
            message = f"--ram is {format_size(self.ram_bytes)}, and only {format_size(available)} is available."
            warnings.warn(f"{message} Using that.", stacklevel=2)
            self.ram_bytes = available

    @property
    def has_cards(self) -> bool:
        return bool(self._cards)

    def check(self, info: ModelInfo, working_bytes: int = 0) -> None:
        """Refuse budgets that the model cannot run in. `working_bytes` is for work that needs more than generating."""
        self.settle(info)
        footprint = self.footprint()
        room_bytes = budget.least_room_bytes(info, len(self._cards), working_bytes)
        if self.ram_bytes < footprint.needed_bytes(room_bytes):
            needed = footprint.quoted_bytes(room_bytes)
            given, advice = f"--ram is {format_size(self.ram_bytes)}", "Raise --ram"
            if self.ram_bytes != self._resources.ram_bytes:
                given, advice = f"only {format_size(self.ram_bytes)} is available", "Close other programs"
            advice += ", or pass --device cpu, which needs less" if self._cards else ""
            raise BudgetError(f"this model needs at least {format_size(needed)} of RAM, and {given}. {advice}.", needed)
        for card, size_bytes in list(self._cards.items()):
            needed = budget.least_room_bytes(info, 0, working_bytes)
            if size_bytes < needed:
                needed = round_up(needed + card.runtime_bytes + card.slack_bytes, MIB)
                message = f"this model needs at least {format_size(needed)} on {card.name}, which has less"
                if self._resources.vram_bytes or self._resources.device != "auto":
                    raise BudgetError(f"{message} free or allowed. Raise --vram, or pass --device cpu.", needed)
                warnings.warn(f"{message} free. Going on without it.", stacklevel=2)
                del self._cards[card]

    def settle(self, info: ModelInfo) -> None:
        """Give back what starting up took, if the model could use it."""
        if self.room_bytes() < 2 * info.paged_bytes + GIB:
            process.be_frugal()

    def footprint(self) -> budget.Footprint:
        peak = process.peak_resident_bytes()
        return budget.Footprint(self._used_bytes() + compiler_bytes(), peak if peak > self._earlier_peak_bytes else 0)

    def room_bytes(self) -> int:
        """The RAM that is left for a model."""
        return self.ram_bytes - budget.MARGIN_BYTES - self._used_bytes() - compiler_bytes()

    def spare_bytes(self, info: ModelInfo) -> int:
        """The RAM beyond the least that the model needs."""
        return self.room_bytes() - budget.least_room_bytes(info, len(self._cards))

    def hardware(
        self, info: ModelInfo, training: bool = False, weights: Path | None = None, thorough: bool = False
    ) -> Hardware:
        """The measured rates for this model's format. The disk's is that of the file `weights`, if there is one.

        A `thorough` measurement takes more RAM, so that a large cache in the processor cannot flatter it.
        """
        room_bytes = self.room_bytes()
        disk = measure_disk(weights)
        cards = [
            measure_card(card, info.format, _dtype(card, info.stored_format), size, room_bytes)
            for card, size in self._cards.items()
        ]
        if self._unified:
            cpu, cards = replace(cards[0], room_bytes=min(room_bytes, cards[0].room_bytes)), []
        else:
            sample_bytes = room_bytes if thorough else min(room_bytes, 128 * MIB)
            cpu = replace(measure_cpu(info.format, sample_bytes, training), room_bytes=room_bytes)
        return Hardware(replace(cpu, link_rate=disk.read_rate), tuple(cards), disk, self.has_cards)

    def plan(
        self,
        info: ModelInfo,
        layers: range,
        workload: Workload,
        drafts: Sequence[Draft] = (),
        weights: Path | None = None,
    ) -> Plan:
        """`decide`, for the `layers` that this machine computes. With one processor it needs no rates."""
        info = replace(info, layers=info.layers[layers.start : layers.stop])
        if self._cards and not self._unified:
            return decide(info, self.hardware(info, weights=weights), workload, drafts)
        cpu = replace(_UNMEASURED, room_bytes=min([self.room_bytes(), *self._cards.values()]))
        return decide(info, Hardware(cpu, (), USUAL_DISK, self.has_cards), workload, drafts)

    def allocate(self, plan: Plan, layers: range, stored: Format, training: bool = False) -> Allocation:
        """Make the tiers for a plan of these `layers`, whose weights are `stored` in this format."""
        ram = Tier(self.ram_bytes - budget.MARGIN_BYTES, self._used_bytes)
        placements = []
        for span in plan.spans:
            card = self._unified if span.card is None else list(self._cards)[span.card]
            own = layers[span.layers.start : span.layers.stop]
            if card:
                placements.append(Placement(own, self._tier(card, ram), card, _dtype(card, stored, training)))
            else:
                placements.append(Placement(own, ram))
        return Allocation(placements, ram, plan.tile_bytes)

    @property
    def _unified(self) -> Accelerator | None:
        """The accelerator that shares RAM, and so takes the CPU's place."""
        return next((card for card in self._cards if card.shares_ram), None)

    def _tier(self, card: Accelerator, ram: Tier) -> Tier:
        if card.shares_ram:
            ram.capacity_bytes = min(ram.capacity_bytes, self._used_bytes() + self._cards[card])
            return ram
        if self._resources.vram_bytes:
            card.limit(self._cards[card] + card.slack_bytes)
        return Tier(self._cards[card])

    def _used_bytes(self) -> int:
        shared_bytes = sum(card.used_bytes() + card.slack_bytes for card in self._cards if card.shares_ram)
        return self.reserved_bytes + process.resident_bytes() + shared_bytes - self.preload.held_bytes

    def _budget_cards(self, cards: list[Accelerator]) -> dict[Accelerator, int]:
        """The bytes of tensors that each card may hold."""
        budgets = {card: int(card.free_bytes() * _SHARE_OF_FREE) for card in cards}
        for card, size in zip(cards, self._resources.vram_for(len(cards)), strict=False):
            budgets[card] = min(budgets[card], size - card.runtime_bytes)
        return {card: size - card.slack_bytes for card, size in budgets.items()}


def _dtype(card: Accelerator, format: Format, training: bool = False) -> torch.dtype:
    """Compute in the weights' own format, and train in 16 bits. A bf16 model can overflow float16, so never gets it."""
    if format == BF16 or format.quantised:
        return torch.bfloat16 if card.has_bf16 else torch.float32
    if training:
        return torch.bfloat16 if card.has_bf16 else torch.float16
    return dtype_of(format)
