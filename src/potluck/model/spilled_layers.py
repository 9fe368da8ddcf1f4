"""Layers whose KV cache is partly on the disk: a thread brings those blocks into one buffer, a layer at a time.

Between two layers' attention it writes back the new rows and reads the next layer's blocks, while the matmuls run. So
the kernels attend in place, and a pass does not wait for each block in turn.
"""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from potluck.memory.blocks import Block
from potluck.memory.buffers import ALIGNMENT, allocate
from potluck.memory.tier import Tier
from potluck.model.kv_cache import KVCache, Run
from potluck.units import round_up

_BUFFER_SHARE = 8  # the buffer may take one part in this many of the flexible memory


@dataclass(frozen=True)
class _Piece:
    block: Block
    memory: torch.Tensor  # its place in the buffer
    old_bytes: int  # those that it had before this pass


class SpilledLayers:
    def __init__(self, store: KVCache, tier: Tier, row_bytes: int) -> None:
        self._store, self._tier, self._row_bytes = store, tier, row_bytes
        self.has_spilled = False  # whether a block was on the disk in this pass, or else in the last
        self._reserved_bytes = 0
        self._buffer: torch.Tensor | None = None
        self._layers: dict[int, list[_Piece]] = {}  # those of this pass that are still to be read, in order
        self._present: list[_Piece] = []
        self._thread: ThreadPoolExecutor | None = None
        self._transfer: Future[None] | None = None
        self._index: int | None = None  # of the layer that the buffer has or is getting

    @contextlib.contextmanager
    def running(self, runs: Sequence[Run]) -> Iterator[None]:
        """A pass. Enter before any block's address is taken, as making room for the buffer may move blocks."""
        self._reserve(runs)
        self.has_spilled = False
        try:
            with ThreadPoolExecutor(1, "potluck-spill") if self._reserved_bytes else contextlib.nullcontext() as thread:
                self._thread = thread
                yield
                self.wait()
        finally:
            self._buffer = self._thread = self._transfer = self._index = None
            self._layers, self._present = {}, []

    def addresses(self, runs: Sequence[Run], index: int, window: int | None) -> list[int] | None:
        """Where each block of a spilled layer will be when it attends, or None if it must go a block at a time."""
        self.has_spilled = True
        blocks = [pair for run in runs for pair in self._store.blocks_of(run, (index, 0))]
        reads_less = window and any(run.stop > window for run in runs)
        if not self._thread or reads_less or any(block.fetch for block, _ in blocks):
            return None
        self._buffer = allocate(self._reserved_bytes) if self._buffer is None else self._buffer
        addresses, pieces, offset = [], [], 0
        for block, old_bytes in blocks:
            memory = block.memory
            if memory is None:
                memory = self._buffer[offset : offset + round_up(block.size_bytes, ALIGNMENT)]
                pieces.append(_Piece(block, memory, old_bytes))
                offset += len(memory)
            addresses.append(memory.data_ptr())
        self._layers[index] = pieces
        return addresses

    def is_next(self, index: int) -> bool:
        return index == self._index

    def move_on(self) -> None:
        """Start to write back the layer that has attended, if any, and to read the next."""
        if self._thread:
            self._index = next(iter(self._layers), None)
            done, self._present = self._present, [] if self._index is None else self._layers.pop(self._index)
            self._transfer = self._thread.submit(self._exchange, done, self._present)

    def wait(self) -> None:
        if self._transfer:
            self._transfer.result()

    def _exchange(self, done: Sequence[_Piece], coming: Sequence[_Piece]) -> None:
        for piece in done:
            self._store.blocks.write_back(piece.block, piece.memory, piece.old_bytes)
        for piece in coming:
            self._store.blocks.read_spilled(piece.block, piece.memory, piece.old_bytes)

    def _reserve(self, runs: Sequence[Run]) -> None:
        """Room for one whole layer, as any of its blocks may be on the disk."""
        size_bytes = 0
        if self.has_spilled:
            rows = self._store.block_rows(self._row_bytes)
            size_bytes = sum(run.stop * self._row_bytes + -(-run.stop // rows) * ALIGNMENT for run in runs)
        if size_bytes * _BUFFER_SHARE > self._tier.flexible_bytes:
            size_bytes = 0
        if size_bytes != self._reserved_bytes:
            self._tier.reserve(self, size_bytes)
            self._reserved_bytes = size_bytes
