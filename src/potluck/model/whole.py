"""The general path, for a family whose layers or attention potluck cannot take apart.

The model's whole body stands as one recurrent layer, whose state is transformers' own cache. Its weights are paged as
usual. The token ids reach that layer inside the hidden state, so the pipeline, cards and pools need nothing new.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from potluck.model.mixers import CACHE_NAMES, is_stepwise

_DIGITS = torch.tensor([1, 128, 128**2, 128**3])  # an id is spelt in digits that bfloat16 holds exactly
_PIECE_TOKENS = 128  # stock attention keeps a score for each of these and each token before it
_SCORE_COPIES = 4
_STATE_NAMES = (*CACHE_NAMES, "state")


@dataclass
class WholeState:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # as the body returned it, by its argument's name


class _BodyOutput:
    """Stands for any family's output class, and has nothing but the hidden state."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> torch.Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class WholeBody(nn.Module):
    """The mixer of that one layer. Without `caches`, each pass computes its sequences from their first token."""

    _body: Any

    def __init__(self, model: Any, body: Any, width: int, caches: bool) -> None:
        super().__init__()
        self._width, self._caches = width, caches
        self._piece_tokens = 1 if any(map(is_stepwise, body.modules())) else _PIECE_TOKENS
        self._stock_model, self._stock_body = model.forward, body.forward
        self.__dict__["_body"] = body  # not as a child: its parameters are the model's
        model.forward, body.forward = self._as_model, self._as_layer

    def forward(self, hidden: torch.Tensor, cache: WholeState | None) -> torch.Tensor:
        ids = (hidden[..., : len(_DIGITS)].long() * _DIGITS.to(hidden.device)).sum(-1)
        if cache is None:
            return self._stock_body(input_ids=ids, use_cache=False)[0]
        if not self._caches:
            cache.tokens += ids[0].tolist()
            return self._stock_body(input_ids=ids.new_tensor([cache.tokens]), use_cache=False)[0][:, -ids.shape[1] :]
        results = []
        for piece in ids.split(self._piece_tokens, dim=1):
            out = self._stock_body(input_ids=piece, use_cache=True, **cache.cache)
            name = next(name for name in _STATE_NAMES if name in out)
            cache.cache = {name: out[name]}
            results.append(out[0])
        return torch.cat(results, dim=1)

    def _as_layer(self, hidden: torch.Tensor, cache: WholeState | None) -> torch.Tensor:
        return self(hidden, cache=cache)

    def _as_model(self, input_ids: torch.Tensor, **_: Any) -> Any:
        hidden = torch.zeros(*input_ids.shape, self._width)
        hidden[..., : len(_DIGITS)] = input_ids[..., None] // _DIGITS % _DIGITS[1]
        output, as_layer = _BodyOutput(self._body(hidden, cache=None)), self._body.forward
        self._body.forward = lambda *_, **__: output
        try:
            return self._stock_model(input_ids=input_ids, use_cache=False)
        finally:
            self._body.forward = as_layer


def whole_bytes(config: Any, lengths: Sequence[int], tokens: int) -> int:
    """At least the size of stock KV caches of these lengths, which cannot spill, and of a pass's attention scores."""
    heads = getattr(config, "num_attention_heads", 0)
    cached_values = 2 * config.hidden_size * getattr(config, "num_hidden_layers", 1) if heads else 0
    scores = _SCORE_COPIES * heads * min(tokens, _PIECE_TOKENS) * max(lengths, default=0)
    return 4 * (cached_values * sum(lengths) + scores)
