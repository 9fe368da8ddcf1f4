"""The state of recurrent layers, for each sequence. It cannot be truncated, so rolling tokens back needs a snapshot."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class RecurrentState:
    cache: Any  # transformers' own
    length: int = 0
    # From before the tentative tokens, if there are any: the cache, its length, and each layer's inputs since.
    snapshot: Any = None
    snapshot_length: int = 0
    inputs: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    def advance(self, count: int, tentative: bool) -> None:
        """Call this before the layers run on `count` more tokens."""
        if not tentative:
            self.settle()
        elif self.snapshot is None:
            self.snapshot, self.snapshot_length = copy.deepcopy(self.cache), self.length
        self.length += count

    def record(self, layer: int, hidden: torch.Tensor) -> None:
        if self.snapshot is not None:
            self.inputs.setdefault(layer, []).append(hidden.clone())

    def can_keep(self, length: int) -> bool:
        return length == self.length or (self.snapshot is not None and self.snapshot_length <= length < self.length)

    def keep(self, length: int, replay: Callable[[int, int, torch.Tensor], object]) -> None:
        """Go back to `length` tokens, by running `replay(layer, start, inputs)` from the snapshot."""
        if length < self.length:
            self.cache, self.length = self.snapshot, length
            if (replayed := length - self.snapshot_length) > 0:
                for layer, inputs in self.inputs.items():
                    replay(layer, self.snapshot_length, torch.cat(inputs)[:replayed])
        self.settle()

    def settle(self) -> None:
        self.snapshot, self.inputs = None, {}
