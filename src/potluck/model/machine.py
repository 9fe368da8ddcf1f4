"""This machine as potluck may use it: its budgets, checked against a model, and the placements that they allow."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from potluck.backends.accelerator import Accelerator, find_accelerators
from potluck.backends.generic.quantise import dtype_of
from potluck.errors import BudgetError, UsageError
from potluck.formats import BF16, Format
from potluck.memory import process
from potluck.memory.device_pager import LANES
from potluck.memory.tier import Tier
from potluck.model.assemble import Placement
from potluck.options import Resources
from potluck.planner import budget
from potluck.planner.cost import Hardware
from potluck.planner.measure import measure_card, measure_cpu
from potluck.planner.measure_disk import measure_disk
from potluck.planner.model_info import ModelInfo
from potluck.planner.placement import Span, Workload, place
from potluck.units import MIB, format_size, round_up

_SHARE_OF_FREE = 0.92  # a default budget leaves the rest for other programs, and for fragmentation


@dataclass(frozen=True)
class Plan:
    placements: list[Placement]
    ram: Tier
    tile_bytes: int


class Machine:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._aside_bytes = resources, 0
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

    def set_aside(self, size_bytes: int) -> None:
        """Keep this much of the budget from the model."""
        self._aside_bytes = size_bytes

    def check(self, info: ModelInfo, working_bytes: int = 0) -> None:
        """Refuse budgets that the model cannot run in. `working_bytes` is for work that needs more than generating."""
        self.settle(info)
        footprint, room_bytes = self.footprint(), budget.least_room_bytes(info, len(self._cards), working_bytes)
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
        if self.room_bytes() < 2 * info.paged_bytes + 1024 * MIB:
            process.be_frugal()

    @property
    def has_cards(self) -> bool:
        return bool(self._cards)

    def footprint(self) -> budget.Footprint:
        peak = process.peak_resident_bytes()
        return budget.Footprint(self._used_bytes(), peak if peak > self._earlier_peak_bytes else 0)

    def spare_bytes(self, info: ModelInfo) -> int:
        """The RAM beyond the least that the model needs."""
        return self.room_bytes() - budget.least_room_bytes(info, len(self._cards))

    def holds(self, info: ModelInfo) -> bool:
        return budget.holds(info, self.spare_bytes(info), self.rooms()[1:])

    def room_bytes(self) -> int:
        """The RAM that is left for a model."""
        return self.ram_bytes - budget.MARGIN_BYTES - self._used_bytes()

    def rooms(self) -> list[int]:
        """The room in RAM, and then on each card that has memory of its own."""
        return [self.room_bytes(), *(size for card, size in self._cards.items() if not card.shares_ram)]

    def hardware(
        self,
        format: Format,
        stored: Format,
        training: bool = False,
        weights: Path | None = None,
        thorough: bool = False,
    ) -> Hardware:
        """Its rates, for weights in `format` that are `stored` in another, in a file such as `weights`.

        A `thorough` measurement takes more RAM, so that a large cache in the processor cannot flatter it.
        """
        room_bytes, disk = self.room_bytes(), measure_disk(weights)
        cards = [
            measure_card(card, format, _dtype(card, stored), size, room_bytes) for card, size in self._cards.items()
        ]
        if any(card.shares_ram for card in self._cards):
            cpu, cards = replace(cards[0], room_bytes=min(room_bytes, cards[0].room_bytes)), []
        else:
            sample_bytes = room_bytes if thorough else min(room_bytes, 128 * MIB)
            cpu = replace(measure_cpu(format, sample_bytes, training), room_bytes=room_bytes)
        return Hardware(replace(cpu, link_rate=disk.read_rate), tuple(cards), disk, self.has_cards)

    def plan(
        self, info: ModelInfo, layers: range, format: Format, workload: Workload, draft_bytes: int,
        try_disk: Callable[[int], float],
    ) -> Plan:  # fmt: skip
        """`try_disk(tile_bytes)` measures the disk. It is called only if weights may have to stream from there."""
        info = replace(info, layers=info.layers[layers.start : layers.stop])
        sizes = list(self._cards.values())
        tile_bytes = budget.tile_bytes_for(info, self.room_bytes() - draft_bytes, sizes, self.has_cards)
        if any(card.shares_ram for card in self._cards):  # Metal's allocator takes 1 GiB at a time for larger ones
            tile_bytes = min(tile_bytes, max(8 * MIB, budget.least_tile_bytes(info)))
        working_bytes = budget.working_bytes(info, tile_bytes)
        room_bytes = self.room_bytes() - draft_bytes - working_bytes
        disk_rate = try_disk(tile_bytes) if info.paged_bytes > room_bytes else float("inf")

        cards, spans = list(self._cards), [Span(range(len(info.layers)), None)]
        if cards and (cards[0].shares_ram or (not layers and self.holds(info))):
            spans = [Span(spans[0].layers, 0)]
        elif cards and layers:
            rates = [
                measure_card(card, format, _dtype(card, format), size - working_bytes - LANES * tile_bytes, room_bytes)
                for card, size in self._cards.items()
            ]
            spans = place(info, replace(measure_cpu(format, room_bytes), link_rate=disk_rate), rates, workload)

        ram = Tier(self.ram_bytes - budget.MARGIN_BYTES, self._used_bytes)
        placements = []
        for span in spans:
            card = None if span.card is None else cards[span.card]
            own = layers[span.layers.start : span.layers.stop]
            placements.append(
                Placement(own, self._tier(card, ram), card, _dtype(card, format)) if card else Placement(own, ram)
            )
        return Plan(placements, ram, tile_bytes)

    def _tier(self, card: Accelerator, ram: Tier) -> Tier:
        if card.shares_ram:
            ram.capacity_bytes = min(ram.capacity_bytes, self._used_bytes() + self._cards[card])
            return ram
        if self._resources.vram_bytes:
            card.limit(self._cards[card] + card.slack_bytes)
        return Tier(self._cards[card])

    def _used_bytes(self) -> int:
        return (
            self._aside_bytes
            + process.resident_bytes()
            + sum(card.used_bytes() + card.slack_bytes for card in self._cards if card.shares_ram)
        )

    def _budget_cards(self, cards: list[Accelerator]) -> dict[Accelerator, int]:
        """The bytes of tensors that each card may hold."""
        sizes = self._resources.vram_bytes
        if cards and len(sizes) not in (0, 1, len(cards)):
            raise UsageError(f"--vram has {len(sizes)} sizes for {len(cards)} devices. Give one, or one for each.")
        budgets = {card: int(card.free_bytes() * _SHARE_OF_FREE) for card in cards}
        for card, size in zip(cards, sizes * len(cards), strict=False):
            budgets[card] = min(budgets[card], size - card.runtime_bytes)
        return {card: size - card.slack_bytes for card, size in budgets.items()}


def _dtype(card: Accelerator, format: Format) -> torch.dtype:
    """Compute in the weights' own format. Without bf16 use float32: such models can overflow float16."""
    format = BF16 if format.quantised else format
    return torch.float32 if format == BF16 and not card.has_bf16 else dtype_of(format)
