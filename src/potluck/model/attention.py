"""Attention over the KV cache, one block at a time, so that its memory does not grow with the context.

This is online softmax: each block gives its attention output and the log-sum-exp of its scores, which merge exactly.
"""

from collections.abc import Hashable, Iterator, Sequence

import torch

from potluck.backends.generic.attention import MASKED, Rule
from potluck.model.kv_cache import KVCache, Run


def attend_rows(
    store: KVCache,
    runs: Sequence[Run],
    layer: Hashable,
    rule: Rule,
    query: torch.Tensor,
    rows: torch.Tensor,
    groups: int,
) -> torch.Tensor:
    """Append `rows`, each a token's keys and then its values, to the KV cache, and attend to (tokens, heads, size)."""
    for run in runs:
        store.append(run, layer, rows if len(runs) == 1 else rows[run.span])
    if (whole := store.attend(runs, layer, rule, query, groups)) is not None:
        return whole
    outputs = []
    for run in runs:
        own, out = query if len(runs) == 1 else query[run.span], None
        if run.tokens == 1 and not run.ancestry:
            blocks = _visible_blocks(store, run, layer, rule.window)
            out = store.backend.block_attention.token(own, groups, rows.shape[1], rule, blocks)
        outputs.append(_attend_run(store, run, layer, rule, own, groups) if out is None else out)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _visible_blocks(
    store: KVCache, run: Run, layer: Hashable, window: int | None
) -> Iterator[tuple[torch.Tensor, bool]]:
    first = _first_visible(run, 0, window)
    for base, data in store.read(run, layer, first):
        yield data[first - base :] if first > base else data, base + len(data) > run.start


def _attend_run(
    store: KVCache, run: Run, layer: Hashable, rule: Rule, query: torch.Tensor, groups: int
) -> torch.Tensor:
    attention, (tokens, _, size) = store.backend.block_attention, query.shape
    query = query.unflatten(1, (groups, -1)).permute(1, 2, 0, 3)  # (groups, heads in a group, tokens, size)
    is_causal = not run.ancestry and rule.sinks is None and run.stop <= (rule.window or run.stop)
    out = total = None
    for base, data in store.read(run, layer, _first_visible(run, 0, rule.window)):
        rows = data.to(query.device).view(query.dtype)
        keys, values = (
            part.unflatten(1, (groups, 1, -1)).permute(1, 2, 0, 3) for part in rows.tensor_split([groups * size], 1)
        )
        piece = max(1, attention.piece_tokens(query, values, rule, store.read_bytes))
        if is_causal and len(rows) == run.stop and piece >= tokens:
            whole = attention.causal(query, keys, values, rule)
            if whole is not None:
                return _by_token(whole)
        for top in range(0, tokens, piece):
            span = slice(top, min(top + piece, tokens))
            first, stop = _first_visible(run, top, rule.window), run.start + span.stop
            slots = range(max(first, base), min(stop, base + len(rows)))
            if not slots:
                continue
            part = slice(slots.start - base, slots.stop - base)
            mask = _mask(run, span, slots, rule.window, query.device)
            inputs = (query[:, :, span], keys[:, :, part], values[:, :, part], mask, rule)
            if rule.sinks is None and piece >= tokens and slots == range(first, stop):
                return _by_token(attention.whole(*inputs))
            if out is None or total is None:
                out = query.new_zeros((*query.shape[:3], values.shape[-1]), dtype=torch.float32)
                total = out.new_full(query.shape[:3], -torch.inf)
                if rule.sinks is not None:
                    total[:] = rule.sinks.view(groups, -1, 1)
            mean, lse = attention.part(*inputs)
            merged = torch.logaddexp(total[:, :, span], lse)
            out[:, :, span].mul_((total[:, :, span] - merged).exp_()[..., None])
            out[:, :, span].addcmul_(mean, (lse - merged).exp_()[..., None])
            total[:, :, span] = merged
    assert out is not None
    return _by_token(out).to(query.dtype)


def _by_token(out: torch.Tensor) -> torch.Tensor:
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def _first_visible(run: Run, token: int, window: int | None) -> int:
    """The first slot inside the sliding window of any of the run's tokens from `token` on."""
    if window is None:
        return 0
    position = int(run.ancestry[1][:, 0].min()) if run.ancestry else run.start + token
    return max(0, position - window + 1)


def _mask(run: Run, span: slice, slots: range, window: int | None, device: torch.device) -> torch.Tensor | None:
    """The additive attention mask, (tokens, slots), or None if every token sees every slot."""
    if run.ancestry:
        sees, distance = (table[span, slots.start : slots.stop].to(device) for table in run.ancestry)
    else:
        first, stop = run.start + span.start, run.start + span.stop
        if slots[-1] <= first and (window is None or stop - 1 - slots[0] < window):
            return None
        positions = torch.arange(first, stop, dtype=torch.int32, device=device)
        distance = positions[:, None] - torch.arange(slots.start, slots.stop, dtype=torch.int32, device=device)
        sees = distance >= 0
    return torch.where(sees if window is None else sees & (distance < window), 0.0, MASKED)
