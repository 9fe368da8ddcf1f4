"""A stock layer's attention over a stage's KV cache: which table its keys go to, and in what form."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from potluck.backends.generic.attention import Rule
from potluck.model.attention import Selection, attend_rows
from potluck.model.attention_hooks import attention_in_use
from potluck.model.indexers import Indexer
from potluck.model.kv_cache import KVCache, Run
from potluck.model.latent import attend_latent
from potluck.model.mixers import parameter_names
from potluck.model.structure import is_indexer, is_latent

_TABLE = "_potluck_table"  # marks stored keys and values. A layer that is handed them shares their table


class CachedAttention:
    """The attention of one layer in one pass."""

    def __init__(self, store: KVCache, runs: list[Run], layer: int) -> None:
        self._store, self._runs, self._layer = store, runs, layer
        self._uses = itertools.count()  # some layers attend more than once
        self._compressed: Selection | None = None

    def __call__(
        self,
        module: Any,
        rule: Rule,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        selection: Selection | None,
    ) -> torch.Tensor:
        """Tensors are as stock layers have them, (1, heads, tokens, size). The result is (tokens, heads, size)."""
        query, groups = query[0].transpose(0, 1), key.shape[1]
        is_one_row = is_latent(module) or (key is value and hasattr(module, "compressor"))
        if is_one_row:
            rule = replace(rule, value_size=key.shape[3])
        table: Hashable | None = getattr(key, _TABLE, None)
        if table is None or getattr(value, _TABLE, None) != table:  # DiffLlama pairs its keys with two sets of values
            table = self._layer, next(self._uses)
            setattr(key, _TABLE, table)
            setattr(value, _TABLE, table)
            parts = [key] if is_one_row and key is value else [key, value]
            rows = torch.cat([part[0].transpose(0, 1).flatten(1) for part in parts], dim=1).to(query.dtype)
            for run in self._runs:
                self._store.append(run, table, rows[run.span])

        def attend(query: torch.Tensor) -> torch.Tensor:
            return attend_rows(self._store, self._runs, table, rule, query, None, groups, selection or self._compressed)

        return attend_latent(module, query, attend) if is_latent(module) else attend(query)

    def index(self, indexer: Indexer, *positional: Any, **named: Any) -> Any:
        output, self._compressed = indexer(self._store, self._runs, self._layer, *positional, **named)
        return output


def hook_attention(layers: Sequence[Any]) -> None:
    """Make the layers' latent attention and indexers use the KV cache, whenever a `CachedAttention` is in use."""
    for layer in layers:
        for module in layer.modules():
            if is_latent(module):
                module.__dict__["expand_kv"] = partial(_expand, module.expand_kv)
        for module in _outermost_indexers(layer):
            module.__dict__["forward"] = partial(_index, Indexer(module, module.forward))


def _outermost_indexers(module: nn.Module) -> Iterable[nn.Module]:
    if is_indexer(module):
        return [module] if "cache" in parameter_names(type(module)) else []
    return [indexer for child in module.children() for indexer in _outermost_indexers(child)]


def _expand(stock: Callable[..., Any], latent: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both go on to attention as they are, in the places of the keys and the values."""
    return (latent, rotary) if isinstance(attention_in_use.get(None), CachedAttention) else stock(latent, rotary)


def _index(indexer: Indexer, *positional: Any, **named: Any) -> Any:
    attention = attention_in_use.get(None)
    if isinstance(attention, CachedAttention):
        return attention.index(indexer, *positional, **named)
    return indexer.stock_forward(*positional, **named)
