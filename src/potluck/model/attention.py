"""Attention over the KV cache, one block at a time, so that its memory does not grow with the context.

This is online softmax: each block gives its attention output and the log-sum-exp of its scores, which merge exactly.
"""

import ctypes
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from potluck.backends.cpu.jit import get_kernel
from potluck.model.kv_cache import KVCache, Run

_MASKED = -1e30  # finite, so that a token which sees nothing in one block gets a weight of zero there and not NaN
_PIECE_TOKENS = 256
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # no other fused CPU kernel gives log-sum-exp


@dataclass(frozen=True)
class Rule:
    """A layer's attention settings."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # (heads,): a logit for each head that takes weight and adds no value
    dropout: float = 0.0  # only in training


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
    size = query.shape[2]
    native = query.is_cpu and query.dtype == torch.float32 and not size % 16 and rows.shape[1] == 2 * groups * size
    native = native and rule.softcap is None and rule.sinks is None
    outputs = []
    for run in runs:
        own, new = (query, rows) if len(runs) == 1 else (query[run.span], rows[run.span])
        store.append(run, layer, new)
        is_one_token = run.span.stop - run.span.start == 1 and not run.ancestry
        attend = _attend_token if native and is_one_token else _attend_run
        outputs.append(attend(store, run, layer, rule, own, groups))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_token(
    store: KVCache, run: Run, layer: Hashable, rule: Rule, query: torch.Tensor, groups: int
) -> torch.Tensor:
    """Attention for one decoded token, in a kernel that reads the KV cache in memory order."""
    query = query.contiguous()
    _, heads, size = query.shape
    out, state = torch.empty(1, heads, size), torch.empty(2, heads)
    scale = ctypes.c_float(rule.scale)
    inputs = (query.data_ptr(), heads, groups, size, ctypes.addressof(scale))
    first = _first_visible(run, 0, rule.window)
    for base, data in store.read(run, layer, first):
        data = data.cpu()
        count, row_bytes = data.shape
        skip = max(0, first - base)
        rows = (data.data_ptr() + skip * row_bytes, count - skip, row_bytes)
        is_first, is_last = base <= first, base + count > run.start
        get_kernel("attention").run(*inputs, *rows, out.data_ptr(), state.data_ptr(), is_first, is_last)
    return out


def _attend_run(
    store: KVCache, run: Run, layer: Hashable, rule: Rule, query: torch.Tensor, groups: int
) -> torch.Tensor:
    tokens, heads, size = query.shape
    query = query.unflatten(1, (groups, -1)).permute(1, 2, 0, 3)  # (groups, heads in a group, tokens, size)
    out = total = None
    for base, data in store.read(run, layer, _first_visible(run, 0, rule.window)):
        rows = data.to(query.device).view(query.dtype)
        keys, values = (
            part.unflatten(1, (groups, 1, -1)).permute(1, 2, 0, 3).expand(-1, query.shape[1], -1, -1)
            for part in rows.tensor_split([groups * size], 1)
        )
        fused = rule.softcap is None and values.shape[-1] == size
        # Without the CPU's fused kernel, the scores of a piece take as much memory as a block.
        piece = _PIECE_TOKENS if fused and query.is_cpu else store.blocks.block_bytes // (4 * heads * len(rows))
        piece = max(1, min(piece, store.blocks.block_bytes // (4 * len(rows))))
        for top in range(0, tokens, piece):
            span = slice(top, min(top + piece, tokens))
            first, stop = _first_visible(run, top, rule.window), run.start + span.stop
            slots = range(max(first, base), min(stop, base + len(rows)))
            if not slots:
                continue
            part = slice(slots.start - base, slots.stop - base)
            mask = _mask(run, span, slots, rule.window, query.device)
            inputs = (query[:, :, span], keys[:, :, part], values[:, :, part])
            if fused and rule.sinks is None and piece >= tokens and slots == range(first, stop):
                sees = None if mask is None else mask == 0
                whole = functional.scaled_dot_product_attention(*inputs, sees, scale=rule.scale)
                return whole.permute(2, 0, 1, 3).flatten(1, 2)
            if out is None or total is None:
                out = query.new_zeros((*query.shape[:3], values.shape[-1]), dtype=torch.float32)
                total = out.new_full(query.shape[:3], -torch.inf)
                if rule.sinks is not None:
                    total[:] = rule.sinks.view(groups, -1, 1)
            if fused and query.is_cpu:
                mean, lse = _flash(*inputs, attn_mask=mask, scale=rule.scale)
            else:
                mean, lse = _plain_part(*inputs, mask, rule)
            merged = torch.logaddexp(total[:, :, span], lse)
            out[:, :, span].mul_((total[:, :, span] - merged).exp_()[..., None])
            out[:, :, span].addcmul_(mean, (lse - merged).exp_()[..., None])
            total[:, :, span] = merged
    assert out is not None
    return out.permute(2, 0, 1, 3).flatten(1, 2).to(query.dtype)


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
    return torch.where(sees if window is None else sees & (distance < window), 0.0, _MASKED)


def _plain_part(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, rule: Rule
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = query.shape[1:3]
    scores = ((query * rule.scale).flatten(1, 2) @ keys[:, 0].mT).float().unflatten(1, shape)
    if rule.softcap is not None:
        scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
    if mask is not None:
        scores += mask
    mean = scores.softmax(-1).to(values.dtype).flatten(1, 2) @ values[:, 0]
    return mean.unflatten(1, shape), scores.logsumexp(-1)
