"""Differentiable causal attention over packed sequences, none of which attends to another."""

import itertools
from collections.abc import Sequence

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from potluck.backends.backend import for_each_head
from potluck.errors import UnsupportedError
from potluck.model.attention import Rule, Selection
from potluck.training.backprop.weights import TrainWeights

_PIECE_TOKENS = 128


def attend(
    weights: TrainWeights,
    lengths: Sequence[int],
    module: object,
    rule: Rule,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    selection: Selection | None = None,
) -> torch.Tensor:
    """Each tensor is (1, heads, tokens, size), and the result is (tokens, heads, size)."""
    if selection:
        raise UnsupportedError("attention with an indexer cannot be trained")
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    groups = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    sizes = [length * count for length, count in groups]
    split = [[part] if len(sizes) == 1 else part.split(sizes) for part in (query, key, value)]
    outputs = []
    for (length, count), *parts in zip(groups, *split, strict=True):
        batch = [part.unflatten(0, (count, length)).transpose(1, 2) for part in parts]  # (count, heads, length, size)
        outputs.append(_attend_batch(weights, rule, *batch).transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_batch(
    weights: TrainWeights, rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    length = query.shape[2]
    plain = rule.softcap is None and rule.sinks is None and not rule.dropout and value.shape[3] == query.shape[3]
    if plain and rule.first_seen(length - 1) == 0:
        return weights.backend.attend_causal(query, key, value, rule.scale, weights.tape.through)
    key, value = for_each_head(query, key, value)
    pieces = []
    for top in range(0, length, _PIECE_TOKENS):
        seen = slice(rule.first_seen(top), top + _PIECE_TOKENS)
        inputs = (rule, top, seen.start, query[:, :, top : seen.stop], key[:, :, seen], value[:, :, seen])
        # Keeping every piece's scores would take memory in the square of the length.
        recompute = torch.is_grad_enabled() and length > _PIECE_TOKENS
        pieces.append(checkpoint(_piece, *inputs, use_reentrant=False) if recompute else _piece(*inputs))
    return torch.cat(pieces, dim=2)


def _piece(
    rule: Rule, top: int, first: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Attention for a chunk of queries, from position `top` on, to keys from position `first` on."""
    scores = ((query * rule.scale) @ key.mT).float()
    if rule.softcap is not None:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[2:])
    scores = scores.masked_fill(~rule.sees(top + rows, top + rows[:, None] - first - columns), -torch.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(3)[..., : len(columns)].to(value.dtype)
    return functional.dropout(weights, rule.dropout) @ value
