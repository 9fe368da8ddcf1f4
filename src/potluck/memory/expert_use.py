"""The eviction policy for experts in RAM: least frequently used, with decay, and mindful of the order of layers.

Belady's policy evicts what is needed latest. This one estimates that time, from how often recent tokens chose an
expert and how soon its layer runs again. `python -m bench policies` compares the two on real routing.
"""

import time
from collections.abc import Sequence

import numpy as np

from potluck import cache

DECAY = 0.97  # for each token
_LASTING_DECAY = 0.999  # of what is kept for the next run, whose text will be another
_LEAST_SHARE = 1e-4
_STORE_EVERY_S = 5.0  # as a run may end at any moment


class ExpertUse:
    """Experts are numbered through the layers, which run in turn and have `counts` experts each."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.shares = np.zeros(sum(counts))  # of the recent tokens, those that chose each expert
        self._starts = np.cumsum([0, *counts])
        self._layer_of = np.repeat(np.arange(len(counts)), counts)
        self._layers = len(counts)
        self._running = -1
        self._lasting = np.zeros_like(self.shares)
        self._key: str | None = None
        self._store_at = 0.0

    def recall(self, files: str) -> None:
        """Start from what earlier runs of these `files` saw, and from now on add to that."""
        self._key = f"shares of {len(self.shares)} experts in {self._layers} layers of {files}"
        if stored := cache.recall("experts", self._key):
            self.shares[:] = self._lasting[:] = stored

    def store(self) -> None:
        if self._key and self._running >= 0:
            cache.store("experts", self._key, self._lasting.round(6).tolist())
            self._store_at = time.monotonic() + _STORE_EVERY_S

    def record(self, experts: Sequence[int], shares: Sequence[float], tokens: int) -> None:
        """Count a pass through one layer: the experts that it used, each with its share of the pass's tokens."""
        self._running = self._layer_of[experts[0]]
        layer = slice(self._starts[self._running], self._starts[self._running + 1])
        now = np.zeros(layer.stop - layer.start)
        now[np.subtract(experts, layer.start)] = shares
        for average, decay in (self.shares[layer], DECAY), (self._lasting[layer], _LASTING_DECAY):
            average += (1 - decay**tokens) * (now - average)
        if self._running == self._layers - 1 and time.monotonic() >= self._store_at:
            self.store()

    def waits(self, experts: np.ndarray) -> np.ndarray:
        """The passes that each is expected to wait for its next use, plus one."""
        layers_ahead = (self._layer_of[experts] - self._running - 1) % self._layers
        return layers_ahead / self._layers + 1 / (self.shares[experts] + _LEAST_SHARE)
