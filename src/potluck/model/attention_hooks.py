"""potluck's attention and mask functions, as transformers' interfaces call them.

They understand causal attention with a window, a soft-cap and sinks, and refuse everything else.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from potluck.backends.generic.attention import Rule
from potluck.errors import UnsupportedError

IMPLEMENTATION = "potluck"
_IGNORED = ("sliding_window", "position_ids", "cache_position", "logits_to_keep", "position_embeddings")

# Set by the stage that is running a layer: (rule, query, key, value) to the output, all as (tokens, heads, size).
attention_in_use: ContextVar[Callable[[Rule, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]] = ContextVar(
    "attention"
)


@dataclass(frozen=True)
class _Mask:
    """A placeholder for an attention mask. A layer's window is that of the mask which the stock model hands it."""

    window: int | None
    mask_function: Callable[..., torch.Tensor]


def _mask(*, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size, mask_function)


def check_mask(mask: object) -> None:
    """Refuse a mask that is anything but causal within its window, by trying it on both sides of each edge."""
    if not isinstance(mask, _Mask):
        return
    reach = mask.window or 4096
    queries = torch.tensor([1, reach - 1, reach, reach + 1, 2 * reach + 1])[:, None]
    keys = (queries - torch.tensor([-1, 0, 1, reach - 1, reach, reach + 1])).clamp(min=0)
    expected = (keys <= queries) & (queries - keys < (mask.window or torch.inf))
    zero = torch.tensor(0)
    if not torch.equal(mask.mask_function(zero, zero, queries, keys), expected):
        raise UnsupportedError("its attention is not causal within a sliding window")


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("it makes its own attention masks")
    for name, option in options.items():
        if name not in _IGNORED and option is not None and not isinstance(option, bool):
            raise UnsupportedError(f"its attention takes {name}")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise UnsupportedError("its attention reshapes the sequence")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = Rule(scale, attention_mask.window, softcap, s_aux, dropout)
    output = attention_in_use.get()(rule, *(part[0].transpose(0, 1) for part in (query, key, value)))
    return output[None].contiguous(), None


class NoCache:
    """A no-op transformers cache. It refuses any use but `update`, as a layer that needs more would run wrongly."""

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return key, value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(f"its layers use their cache's {name}")


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
