"""A step's gradients, summed in float32 a tile at a time. Each is keyed by its tile of master weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from potluck.checkpoint.tensors import StoredTensor
from potluck.memory.step_store import StepStore
from potluck.memory.tier import Levels


class Gradients:
    def __init__(self, store: StepStore) -> None:
        self.store = store
        self._held: dict[StoredTensor, tuple[torch.Tensor, Levels]] = {}
        self._squared_norms: dict[StoredTensor, torch.Tensor] = {}

    @contextmanager
    def adding(self, piece: StoredTensor, levels: Levels, hold: bool) -> Iterator[torch.Tensor]:
        """The sum so far, to add to in place. With `hold` it stays until `flush`, in the caller's reserved memory."""
        total = self._held.pop(piece)[0] if piece in self._held else self.take(piece, levels[0][1])
        yield total
        if hold:
            self._held[piece] = total, levels
        else:
            self._put(piece, total, levels)

    def flush(self) -> None:
        while self._held:
            piece, (total, levels) = self._held.popitem()
            self._put(piece, total, levels)

    def take(self, piece: StoredTensor, device: torch.device) -> torch.Tensor:
        """A finished gradient, which is zero for a piece that no token reached, such as an unchosen expert."""
        if self._squared_norms.pop(piece, None) is None:
            return self.store.pool.empty(piece.shape, torch.float32, device).zero_()
        return self.store.take(piece, device)

    def squared_norm(self) -> float:
        return sum(
            float(self._squared_norms[piece]) for piece in sorted(self._squared_norms, key=lambda piece: piece.offset)
        )

    def clear(self) -> None:
        """Drop the gradients, and all else in the step store."""
        self._held.clear()
        self._squared_norms.clear()
        self.store.clear()

    def _put(self, piece: StoredTensor, total: torch.Tensor, levels: Levels) -> None:
        self._squared_norms[piece] = total.view(-1).dot(total.view(-1))
        self.store.put(piece, total, levels, own=True)
