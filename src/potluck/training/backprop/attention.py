"""Differentiable causal attention over packed sequences, none of which attends to another."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from potluck.model.attention import Rule
from potluck.training.backprop.tape import Tape

_PIECE_TOKENS = 128
_aten = torch.ops.aten


def attend(
    tape: Tape, lengths: Sequence[int], rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Each tensor, and the result, is (tokens, heads, size)."""
    groups = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    sizes = [length * count for length, count in groups]
    split = [[part] if len(sizes) == 1 else part.split(sizes) for part in (query, key, value)]
    outputs = []
    for (length, count), *parts in zip(groups, *split, strict=True):
        batch = [part.unflatten(0, (count, length)).transpose(1, 2) for part in parts]  # (count, heads, length, size)
        outputs.append(_attend_batch(tape, rule, *batch).transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_batch(tape: Tape, rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    if group > 1:  # grouped-query attention
        key, value = (part.repeat_interleave(group, 1) for part in (key, value))
    plain = rule.softcap is None and rule.sinks is None and not rule.dropout and value.shape == query.shape
    if plain and length <= (rule.window or length):
        if query.is_cpu:
            return _Flash.apply(query, key, value, rule.scale, tape)
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=rule.scale)
    pieces = []
    for top in range(0, length, _PIECE_TOKENS):
        seen = slice(max(0, top - (rule.window or length) + 1), top + _PIECE_TOKENS)
        inputs = (rule, top - seen.start, query[:, :, top : seen.stop], key[:, :, seen], value[:, :, seen])
        # Keeping every piece's scores would take memory in the square of the length.
        recompute = torch.is_grad_enabled() and length > _PIECE_TOKENS
        pieces.append(checkpoint(_piece, *inputs, use_reentrant=False) if recompute else _piece(*inputs))
    return torch.cat(pieces, dim=2)


class _Flash(torch.autograd.Function):
    """torch's fused causal attention for the CPU, with what its backward pass needs on the tape."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, tape: Tape
    ) -> torch.Tensor:
        def compute() -> tuple[torch.Tensor, ...]:
            results = _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True, scale=scale)
            return tuple(result.transpose(1, 2) for result in results)  # as they lie in memory

        out, logsumexp = (result.transpose(1, 2) for result in tape.through(2, compute))
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *backward(gradients[0], *ctx.saved_tensors, 0.0, True, scale=ctx.scale), None, None


def _piece(rule: Rule, ahead: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Attention for a chunk of queries, the first of which is `ahead` positions after the first key."""
    scores = ((query * rule.scale) @ key.mT).float()
    if rule.softcap is not None:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[2:])
    distance = rows[:, None] + ahead - columns
    scores = scores.masked_fill((distance < 0) | (distance >= (rule.window or len(columns))), -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(3)[..., : len(columns)].to(value.dtype)
    return functional.dropout(weights, rule.dropout) @ value
