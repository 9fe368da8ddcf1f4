"""RoPE's cosines and sines, which the family's own code makes for many positions at once."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from potluck.model.forward_batch import ForwardBatch
from potluck.model.layer_hooks import LayerHooks
from potluck.model.meta_model import MetaModel

_POSITIONS = 128  # in a table
_KEPT_TABLES = 40  # enough for the largest batch


class Turn(NamedTuple):
    """Where a layer's part of a row is: `half` cosines from `offset_bytes` on, and then as many sines."""

    offset_bytes: int
    half: int


class RotaryTables:
    """A row has all that a position needs, for each kind of layer."""

    def __init__(self, meta: MetaModel, hooks: LayerHooks, layers: range) -> None:
        self._hooks, self._layers, self._context, self._switch = hooks, layers, meta.context, meta.rope_switch
        self.turns: dict[int, Turn] = {}
        self._sources: dict[int, int] = {}  # the first layer of each kind, and its `half`
        kinds: dict[int, Turn] = {}
        calls = hooks.calls(ForwardBatch.text(0, 0, 3), layers)
        self._row_bytes = 0
        for index, call in calls.items():
            cos, sin = call.named["position_embeddings"]
            if id(cos) not in kinds:
                half = sin.shape[-1] // 2 if torch.equal(*sin.chunk(2, -1)) else sin.shape[-1]  # most repeat themselves
                kinds[id(cos)], self._sources[index] = Turn(self._row_bytes, half), half
                self._row_bytes += 2 * half * 4
            self.turns[index] = kinds[id(cos)]
        self._table = lru_cache(_KEPT_TABLES)(self._make)

    def rows(self, batch: ForwardBatch) -> tuple[list[int], list[torch.Tensor]]:
        """The address of each token's row, and the tables that must be kept while those are used."""
        switch, size = self._switch, self._row_bytes
        tables = [
            self._table(position // _POSITIONS, switch is not None and length > switch)
            for position, length in zip(batch.positions, batch.lengths, strict=True)
        ]
        places = zip(tables, batch.positions, strict=True)
        return [table.data_ptr() + position % _POSITIONS * size for table, position in places], tables

    def _make(self, number: int, is_long: bool) -> torch.Tensor:
        # Dynamic RoPE would change its frequencies on seeing a position past the context.
        last = self._context - 1 if self._context else (number + 1) * _POSITIONS
        positions = tuple(min(last, number * _POSITIONS + index) for index in range(_POSITIONS))
        length = self._switch + 1 if self._switch and is_long else 1
        batch = replace(ForwardBatch.text(0, 0, _POSITIONS), positions=positions, lengths=(length,) * _POSITIONS)
        calls = self._hooks.calls(batch, range(self._layers.start, max(self._sources) + 1))
        tables = ((calls[index].named["position_embeddings"], half) for index, half in self._sources.items())
        return torch.cat([table[0, :, :half] for pair, half in tables for table in pair], 1)
