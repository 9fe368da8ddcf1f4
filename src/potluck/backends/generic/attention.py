"""Attention of some queries to one block of keys and values, in plain torch.

A query is (groups, heads in a group, tokens, size). Keys and values are (groups, 1, slots, size), and a mask is
additive, (tokens, slots).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.nn import functional

from potluck.backends.verdicts import Trial

MASKED = -1e30  # finite, so that a token which sees nothing in one block gets a weight of zero there and not NaN


@dataclass(frozen=True)
class Rule:
    """A layer's attention settings."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # (heads,): a logit for each head that takes weight and adds no value
    dropout: float = 0.0  # only in training
    chunk: int | None = None  # a token sees only its own chunk of this many positions
    value_size: int | None = None  # if the cache holds only keys, the first so many of which are the values

    def first_seen(self, position: int) -> int:
        """The first position that a token at this one sees."""
        in_window = max(0, position - self.window + 1) if self.window else 0
        return max(in_window, position - position % self.chunk) if self.chunk else in_window

    def sees(self, positions: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        """Whether tokens at these positions see what is `distance`, (tokens, slots), before them."""
        sees = distance >= 0
        if self.window:
            sees &= distance < self.window
        if self.chunk:
            sees &= distance <= positions[:, None] % self.chunk
        return sees


class BlockAttention:
    def __init__(self, trusts: Callable[[str, Callable[[], Trial]], bool] = lambda path, make_trial: True) -> None:
        self._trusts = trusts

    def token(
        self, query: torch.Tensor, groups: int, row_values: int, rule: Rule, blocks: Iterable[tuple[torch.Tensor, bool]]
    ) -> torch.Tensor | None:
        """One token's output, if there is a kernel for that. It sees all of `blocks`: bytes, and whether they end."""
        return None

    def piece_tokens(self, query: torch.Tensor, values: torch.Tensor, rule: Rule, size_bytes: int) -> int:
        """How many queries to take at once, so that their scores fit in `size_bytes`."""
        return size_bytes // (4 * query.shape[0] * query.shape[1] * values.shape[2])

    def whole(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, rule: Rule
    ) -> torch.Tensor:
        """The output, when the block has all that the queries see and the rule has no sinks."""
        return self.part(query, keys, values, mask, rule)[0]

    def causal(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: Rule) -> torch.Tensor | None:
        """`whole` for plain text that ends where the block does, if a kernel can do that with no mask or scores."""
        groups, share, _, size = query.shape
        path = f"causal attention ({groups * share} heads of {size} in {groups} groups, {query.dtype})"
        if suits_fused_kernels(query, values, rule) and self._trusts(path, lambda: _causal_trial(query)):
            return _causal(query, keys, values, rule.scale)
        return None

    def part(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, rule: Rule
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output over this block alone, and the log-sum-exp of its scores."""
        shape = query.shape[1:3]
        scores = ((query * rule.scale).flatten(1, 2) @ keys[:, 0].mT).float().unflatten(1, shape)
        if rule.softcap is not None:
            scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
        if mask is not None:
            scores += mask
        mean = scores.softmax(-1).to(values.dtype).flatten(1, 2) @ values[:, 0]
        return mean.unflatten(1, shape), scores.logsumexp(-1)


def suits_fused_kernels(query: torch.Tensor, values: torch.Tensor, rule: Rule) -> bool:
    """Many heads that share one latent vector are faster as the rows of a plain matmul."""
    return rule.softcap is None and rule.value_size is None and values.shape[-1] == query.shape[-1]


def _causal(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    from torch.nn.attention.bias import causal_lower_right  # which takes seconds to import

    # Never expand the keys: with a stride of 0 and a mask, CUDA's kernel is wrong at some lengths (pytorch#191937).
    tokens, slots = query.shape[2], keys.shape[2]
    mask = causal_lower_right(tokens, slots) if tokens > 1 else None
    heads, keys, values = (part.flatten(0, 1)[None] for part in (query, keys, values))
    out = functional.scaled_dot_product_attention(heads, keys, values, mask, scale=scale, enable_gqa=True)
    return out[0].unflatten(0, query.shape[:2])


def _causal_trial(like: torch.Tensor) -> Trial:
    """The first half of the tokens is in the cache, for odd lengths. For even ones nothing is."""
    groups, share, _, size = like.shape
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(65, groups, share, size, generator=generator).to(like).permute(1, 2, 0, 3)
    rows = torch.randn(65, 2, groups, 1, size, generator=generator).to(like).permute(1, 2, 3, 0, 4)
    rule = Rule(size**-0.5)

    def inputs(length: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        cached = length // 2 if length % 2 else 0
        return query[:, :, cached:length], rows[0, :, :, :length], rows[1, :, :, :length]

    def plain(length: int) -> torch.Tensor:
        own, keys, values = inputs(length)
        mask = torch.full((length, length), MASKED, device=like.device).triu(1)[-own.shape[2] :]
        return BlockAttention().part(own, keys, values, mask, rule)[0].permute(2, 0, 1, 3)

    return Trial(lambda length: _causal(*inputs(length), rule.scale).permute(2, 0, 1, 3), plain, 0.05, 65)
