"""A mixture's made-up routing, and where its experts' weights go: from the file, through RAM, to the card."""

import bisect
import itertools
import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from bench import routing
from bench.shapes import Shape
from potluck.checkpoint.tensors import StoredTensor

Expert = tuple[int, int]  # its layer and its number
Entry = tuple[int, int, Any]  # where a label starts and stops
_PAGE_BYTES = 4096  # a read may begin and end with this much of other tensors


@dataclass(eq=False)
class Crossing:
    """Some of an expert's weights, from when they cross PCIe."""

    expert: Expert
    size_bytes: int
    uses: int  # by tokens, while they were on the card
    copies: int = 0  # that the card holds


class _Ranges:
    """Labels on ranges of a memory. A new one replaces those that it overlaps."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def _span(self, start: int, stop: int) -> slice:
        first = bisect.bisect_right(self._entries, start, key=lambda entry: entry[1])
        return slice(first, bisect.bisect_left(self._entries, stop, lo=first, key=lambda entry: entry[0]))

    def within(self, start: int, stop: int) -> list[Entry]:
        """Cut to the range, and counted from its start."""
        entries = self._entries[self._span(start, stop)]
        return [(max(low, start) - start, min(high, stop) - start, label) for low, high, label in entries]

    def put(self, start: int, stop: int, entries: list[Entry]) -> None:
        self._entries[self._span(start, stop)] = [(start + low, start + high, label) for low, high, label in entries]


class _OnCard(_Ranges):
    """One allocation's crossings, which know how many places hold them."""

    def put(self, start: int, stop: int, entries: list[Entry]) -> None:
        for _, _, crossing in self.within(start, stop):
            crossing.copies -= 1
        for _, _, crossing in entries:
            crossing.copies += 1
        super().put(start, stop, entries)

    def __del__(self) -> None:
        for _, _, crossing in self._entries:
            crossing.copies -= 1


class Experts:
    def __init__(self, shape: Shape, tensors: list[StoredTensor]) -> None:
        self.shape = shape
        self.crossings: list[Crossing] = []
        self._generator = torch.Generator().manual_seed(0)
        routed = range(shape.layers if shape.experts else 0)
        self._constants = [routing.preferences(shape.experts, shape.top_k, self._generator) for _ in routed]
        self._layers = itertools.cycle(range(shape.layers))
        self._file, self._ram, self._lock = _Ranges(), _Ranges(), threading.Lock()
        self._crossed: dict[Expert, list[Crossing]] = {}
        self._wanted: dict[Expert, int] = {}  # by how many tokens, in the layer that was routed last
        self._expert_bytes: Counter[int] = Counter()  # by layer
        self.choices = self.choices_on_card = 0
        for tensor in (one for one in tensors if "_exps" in one.name):
            layer, step = int(tensor.name.split(".")[1]), tensor.size_bytes // shape.experts
            self._expert_bytes[layer] += step
            entries = [(number * step, (number + 1) * step, (layer, number)) for number in range(shape.experts)]
            self._file.put(tensor.offset, tensor.offset + tensor.size_bytes, entries)

    def route(self, tokens: int) -> torch.Tensor:
        """The next layer's choices, as (tokens, top_k)."""
        layer = next(self._layers)
        choices = routing.choose(self._constants[layer], tokens, self.shape.top_k, self._generator)
        numbers, counts = choices.unique(return_counts=True)
        self._wanted = {(layer, number): count for number, count in zip(numbers.tolist(), counts.tolist(), strict=True)}
        for expert, count in self._wanted.items():
            on_card = self._crossed[expert] = [one for one in self._crossed.get(expert, ()) if one.copies]
            for crossing in on_card:
                crossing.uses += count
            self.choices += count
            if sum(one.size_bytes for one in on_card) >= self._expert_bytes[layer]:
                self.choices_on_card += count
        return choices

    def note_read(self, offset: int, address: int, size_bytes: int) -> None:
        with self._lock:
            entries = self._file.within(offset, offset + size_bytes)
            self._ram.put(address, address + size_bytes, [one for one in entries if one[1] - one[0] > _PAGE_BYTES])

    def note_copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Of bytes, within either memory or up to the card."""
        if source.dtype != torch.uint8 or source.numel() <= _PAGE_BYTES or (source.is_meta and not target.is_meta):
            return
        with self._lock:
            memory, start = self._place(source)
            entries = memory.within(start, start + source.numel())
            if target.is_meta and not source.is_meta:
                entries = [(low, high, self._cross(expert, high - low)) for low, high, expert in entries]
            memory, start = self._place(target)
            memory.put(start, start + target.numel(), entries)

    def _cross(self, expert: Expert, size_bytes: int) -> Crossing:
        crossing = Crossing(expert, size_bytes, self._wanted.get(expert, 0))
        self.crossings.append(crossing)
        self._crossed.setdefault(expert, []).append(crossing)
        return crossing

    def _place(self, tensor: torch.Tensor) -> tuple[_Ranges, int]:
        if not tensor.is_meta:
            return self._ram, tensor.data_ptr()
        return vars(tensor.untyped_storage()).setdefault("experts", _OnCard()), tensor.storage_offset()
