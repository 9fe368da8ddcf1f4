"""Attention over the KV cache, one block at a time, so that its memory does not grow with the context.

This is online softmax: each block gives its attention output and the log-sum-exp of its scores, which merge exactly.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from potluck.backends.generic.attention import MASKED, Rule
from potluck.model.kv_cache import KVCache, Run


@dataclass(frozen=True)
class Selection:
    """What an indexer has chosen for each token to attend to."""

    slots: torch.Tensor  # (groups or 1, tokens, count), with -1 for none
    block: int = 1  # each number stands for a block of this many slots
    table: Hashable | None = None  # of compressed keys, which are seen as well as the layer's own


def attend_rows(
    store: KVCache,
    runs: Sequence[Run],
    layer: Hashable,
    rule: Rule,
    query: torch.Tensor,
    rows: torch.Tensor | None,
    groups: int,
    selection: Selection | None = None,
) -> torch.Tensor:
    """Append any `rows`, each a token's keys and then its values, to the cache. Attend to (tokens, heads, size)."""
    if rows is not None:
        for run in runs:
            store.append(run, layer, rows if len(runs) == 1 else rows[run.span])
    if not selection and (whole := store.attend(runs, layer, rule, query, groups)) is not None:
        return whole
    outputs = []
    for run in runs:
        own, out = query if len(runs) == 1 else query[run.span], None
        if run.tokens == 1 and not run.ancestry and not selection:
            row_values = store.row_bytes(run, layer) // query.itemsize
            blocks = _visible_blocks(store, run, layer, rule)
            out = store.backend.block_attention.token(own, groups, row_values, rule, blocks)
        if out is None:
            chosen = replace(selection, slots=selection.slots[:, run.span]) if selection else None
            out = _attend_run(store, run, layer, rule, own, groups, chosen)
        outputs.append(out)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _Merged:
    """The output over the blocks so far, and the log-sum-exp of their scores."""

    def __init__(self, query: torch.Tensor, sinks: torch.Tensor | None) -> None:
        self._query, self._sinks = query, sinks
        self._sums: tuple[torch.Tensor, torch.Tensor] | None = None

    def add(self, span: slice, mean: torch.Tensor, lse: torch.Tensor) -> None:
        if self._sums is None:
            shape = self._query.shape[:3]
            zeros = self._query.new_zeros((*shape, mean.shape[-1]), dtype=torch.float32)
            self._sums = zeros, zeros.new_full(shape, -torch.inf)
            if self._sinks is not None:
                self._sums[1][:] = self._sinks.view(shape[0], -1, 1)
        out, total = (one[:, :, span] for one in self._sums)
        merged = torch.logaddexp(total, lse)
        out.mul_((total - merged).exp_()[..., None])
        out.addcmul_(mean, (lse - merged).exp_()[..., None])
        total.copy_(merged)

    def output(self) -> torch.Tensor:
        assert self._sums
        return _by_token(self._sums[0]).to(self._query.dtype)


def _visible_blocks(store: KVCache, run: Run, layer: Hashable, rule: Rule) -> Iterator[tuple[torch.Tensor, bool]]:
    first = _first_visible(run, 0, rule)
    for base, data in store.read(run, layer, first):
        yield data[first - base :] if first > base else data, base + len(data) > run.start


def _attend_run(
    store: KVCache, run: Run, layer: Hashable, rule: Rule, query: torch.Tensor, groups: int, selection: Selection | None
) -> torch.Tensor:
    attention, tokens = store.backend.block_attention, len(query)
    query = query.unflatten(1, (groups, -1)).permute(1, 2, 0, 3)  # (groups, heads in a group, tokens, size)
    merged = _Merged(query, rule.sinks)
    if selection:
        _add_selected(merged, store, run, selection.table or layer, rule, query, selection)
        if not selection.table:
            return merged.output()
    is_alone = rule.sinks is None and not selection  # so one block's output may be the whole
    is_causal = is_alone and not run.ancestry and rule.first_seen(run.stop - 1) == 0
    for base, data in store.read(run, layer, _first_visible(run, 0, rule)):
        rows = data.to(query.device).view(query.dtype)
        keys, values = _keys_and_values(rows, query, rule)
        piece = max(1, attention.piece_tokens(query, values, rule, store.read_bytes))
        if is_causal and len(rows) == run.stop and piece >= tokens:
            whole = attention.causal(query, keys, values, rule)
            if whole is not None:
                return _by_token(whole)
        for top in range(0, tokens, piece):
            span = slice(top, min(top + piece, tokens))
            first, stop = _first_visible(run, top, rule), run.start + span.stop
            slots = range(max(first, base), min(stop, base + len(rows)))
            if not slots:
                continue
            part = slice(slots.start - base, slots.stop - base)
            mask = _mask(run, span, slots, rule, query.device)
            inputs = (query[:, :, span], keys[:, :, part], values[:, :, part], mask, rule)
            if is_alone and piece >= tokens and slots == range(first, stop):
                return _by_token(attention.whole(*inputs))
            merged.add(span, *attention.part(*inputs))
    return merged.output()


def _add_selected(
    merged: _Merged, store: KVCache, run: Run, table: Hashable, rule: Rule, query: torch.Tensor, selection: Selection
) -> None:
    """Only the rows that some token of a piece has chosen are multiplied."""
    attention = store.backend.block_attention
    for base, data in store.read(run, table, 0):
        rows = data.to(query.device).view(query.dtype)
        size_bytes = store.read_bytes // len(selection.slots)
        piece = max(1, attention.piece_tokens(query, _keys_and_values(rows, query, rule)[1], rule, size_bytes))
        slots = torch.arange(base, base + len(rows), device=query.device)
        for top in range(0, run.tokens, piece):
            span = slice(top, min(top + piece, run.tokens))
            sees = _chosen(selection.slots[:, span], selection.block, base, len(rows))
            if selection.block > 1:  # a token's own block goes on past it
                sees &= slots <= torch.arange(span.start, span.stop, device=query.device)[:, None] + run.start
            used = sees.flatten(0, 1).any(0).nonzero()[:, 0]
            if len(used):
                keys, values = _keys_and_values(rows[used], query, rule)
                mask = torch.where(sees[:, None, :, used], 0.0, MASKED)
                merged.add(span, *attention.part(query[:, :, span], keys, values, mask, rule))


def _chosen(blocks: torch.Tensor, block: int, base: int, count: int) -> torch.Tensor:
    """Whether each of `count` slots from `base` on is in one of the `blocks` along the last axis."""
    first, stop = base // block, -(-(base + count) // block)
    columns = torch.where((blocks >= first) & (blocks < stop), blocks - first, stop - first).long()
    chosen = blocks.new_zeros((*blocks.shape[:-1], stop - first + 1), dtype=torch.bool).scatter_(-1, columns, True)
    return chosen.repeat_interleave(block, -1)[..., base % block :][..., :count]


def _keys_and_values(rows: torch.Tensor, query: torch.Tensor, rule: Rule) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as (groups, 1, slots, size)."""
    groups, size = query.shape[0], query.shape[3]
    parts = (rows, rows[:, : rule.value_size]) if rule.value_size else rows.tensor_split([groups * size], 1)
    keys, values = (part.unflatten(1, (groups, 1, -1)).permute(1, 2, 0, 3) for part in parts)
    return keys, values


def _by_token(out: torch.Tensor) -> torch.Tensor:
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def _first_visible(run: Run, token: int, rule: Rule) -> int:
    """The first slot that any of the run's tokens from `token` on sees."""
    if not (rule.window or rule.chunk):
        return 0
    return rule.first_seen(int(run.ancestry[1][:, 0].min()) if run.ancestry else run.start + token)


def _mask(run: Run, span: slice, slots: range, rule: Rule, device: torch.device) -> torch.Tensor | None:
    """The additive attention mask, (tokens, slots), or None if every token sees every slot."""
    if run.ancestry:
        is_ancestor, distance = (table[span, slots.start : slots.stop] for table in run.ancestry)
        sees = (is_ancestor & rule.sees(run.ancestry[1][span, 0], distance)).to(device)
    else:
        first, stop = run.start + span.start, run.start + span.stop
        if slots[-1] <= first and rule.first_seen(stop - 1) <= slots[0]:
            return None
        positions = torch.arange(first, stop, dtype=torch.int32, device=device)
        distance = positions[:, None] - torch.arange(slots.start, slots.stop, dtype=torch.int32, device=device)
        sees = rule.sees(positions, distance)
    return torch.where(sees, 0.0, MASKED)
