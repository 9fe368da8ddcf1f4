"""A step's gradients, summed in float32 a tile at a time. Each is named by the piece of state that it belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from potluck.checkpoint.tensors import StoredTensor
from potluck.memory.step_store import StepStore
from potluck.memory.tier import Levels


class Gradients:
    def __init__(self, store: StepStore) -> None:
        self._store = store
        self._at_hand: dict[StoredTensor, tuple[torch.Tensor, Levels]] = {}
        self._squares: dict[StoredTensor, torch.Tensor] = {}

    @contextmanager
    def adding(self, piece: StoredTensor, levels: Levels, hold: bool) -> Iterator[torch.Tensor]:
        """The sum so far, to add to in place. With `hold` it stays at hand until `settle`, in the caller's room."""
        total = self._at_hand.pop(piece)[0] if piece in self._at_hand else self.take(piece, levels[0][1])
        yield total
        if hold:
            self._at_hand[piece] = total, levels
        else:
            self._put(piece, total, levels)

    def settle(self) -> None:
        while self._at_hand:
            piece, (total, levels) = self._at_hand.popitem()
            self._put(piece, total, levels)

    def fetch(self, piece: StoredTensor) -> None:
        self._store.fetch([piece])

    def take(self, piece: StoredTensor, device: torch.device) -> torch.Tensor:
        """Zeros for a piece that no token reached, such as an expert that was never chosen."""
        if self._squares.pop(piece, None) is None:
            return self._store.pool.empty(piece.shape, torch.float32, device).zero_()
        return self._store.take(piece, device)

    def squared_norm(self) -> float:
        return sum(float(self._squares[piece]) for piece in sorted(self._squares, key=lambda piece: piece.offset))

    def clear(self) -> None:
        """Drop these and all else on the step store."""
        self._at_hand.clear()
        self._squares.clear()
        self._store.clear()

    def _put(self, piece: StoredTensor, total: torch.Tensor, levels: Levels) -> None:
        self._squares[piece] = total.view(-1).dot(total.view(-1))
        self._store.put(piece, total, levels, own=True)
