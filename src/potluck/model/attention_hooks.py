"""potluck's attention and mask functions, as transformers' interfaces call them.

They understand causal attention with a window or chunks, a soft-cap, sinks and an indexer, and refuse everything else.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from potluck.backends.generic.attention import Rule
from potluck.errors import UnsupportedError
from potluck.model.attention import Selection

IMPLEMENTATION = "potluck"
_IGNORED = ("sliding_window", "position_ids", "cache_position", "logits_to_keep", "position_embeddings", "input_ids")

# Takes the module, its rule, its query, key and value as (1, heads, tokens, size), and what its indexer chose.
# Gives (tokens, heads, size).
Attention = Callable[[Any, Rule, torch.Tensor, torch.Tensor, torch.Tensor, Selection | None], torch.Tensor]
attention_in_use: ContextVar[Attention] = ContextVar("attention")  # set by the stage that is running a layer


@dataclass(frozen=True)
class _Mask:
    """A placeholder for an attention mask. A layer's window is that of the mask which the stock model hands it."""

    window: int | None
    chunk: int | None
    mask_function: Callable[..., torch.Tensor]
    dtype = torch.float32

    def __getitem__(self, index: tuple[object, ...]) -> "_Mask":
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise UnsupportedError("it makes its own attention masks")
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Mask":
        """A layer may extend its mask for compressed keys, of which it is given none: they stay in the cache."""
        if function is not torch.cat or len(args[0]) != 2 or not isinstance(args[0][0], cls) or args[0][1].numel():
            raise UnsupportedError("it makes its own attention masks")
        return args[0][0]


def _mask(*, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **options: Any) -> _Mask:
    if local_size and local_size == getattr(options.get("config"), "attention_chunk_size", None):
        zero, edge = torch.tensor(0), torch.tensor(local_size)
        if not mask_function(zero, zero, edge, edge - 1):
            return _Mask(None, local_size, mask_function)
    return _Mask(local_size, None, mask_function)


def check_mask(mask: object) -> None:
    """Refuse a mask that is anything but causal within its window or chunk, by trying it on both sides of each edge."""
    if isinstance(mask, dict):
        for one in mask.values():
            check_mask(one)
    if not isinstance(mask, _Mask):
        return
    reach = mask.window or mask.chunk or 4096
    queries = torch.tensor([1, reach - 1, reach, reach + 1, 2 * reach + 1])[:, None]
    keys = (queries - torch.tensor([-1, 0, 1, 2, reach - 1, reach, reach + 1])).clamp(min=0)
    expected = Rule(1.0, mask.window, None, None, 0.0, mask.chunk).sees(queries[:, 0], queries - keys)
    zero = torch.tensor(0)
    if not torch.equal(mask.mask_function(zero, zero, queries, keys), expected):
        raise UnsupportedError("its attention is not causal within a sliding window or a chunk")


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    dropout: float = 0.0,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    selection = window = chunk = None
    if indices is not None:
        selection = Selection(indices)
    elif block_indices is not None:
        selection = Selection(block_indices[0], module.indexer.block_size)
    elif isinstance(attention_mask, _Mask):
        window, chunk = attention_mask.window, attention_mask.chunk
    else:
        raise UnsupportedError("it makes its own attention masks")
    for name, option in options.items():
        if name not in _IGNORED and option is not None and not isinstance(option, bool):
            raise UnsupportedError(f"its attention takes {name}")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise UnsupportedError("its attention reshapes the sequence")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = Rule(scale, window, softcap, s_aux, dropout, chunk)
    return attention_in_use.get()(module, rule, query, key, value, selection)[None].contiguous(), None


class NoCache:
    """A no-op transformers cache. It refuses any other use, as a layer that needs more would run wrongly."""

    def __init__(self, position_ids: torch.Tensor | None = None) -> None:
        self._position_ids = position_ids

    def get_seq_length(self, *_: Any) -> torch.Tensor:
        """A layer adds this to each token's number in the pass to find its position, so there is one for each."""
        if self._position_ids is None:
            raise UnsupportedError("its layers use their cache's length")
        positions = self._position_ids[0]
        return positions - torch.arange(len(positions), device=positions.device)

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return key, value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(f"its layers use their cache's {name}")


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
