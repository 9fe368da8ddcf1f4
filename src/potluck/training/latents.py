"""Latent attention's second matrix, which transformers has whole, and GGUF as keys, transposed, and values."""

from collections.abc import Iterator
from typing import Any

import torch

from potluck.model.values import Values, regrouped

WHOLE, KEYS, VALUES = "kv_b_proj.weight", "kv_b_proj.k_b.weight", "kv_b_proj.v_b.weight"


def split_shapes(shapes: dict[str, tuple[int, ...]], config: Any) -> dict[str, tuple[int, ...]]:
    split = {name: shape for name, shape in shapes.items() if not name.endswith(WHOLE)}
    for name in (name for name in shapes if name.endswith(WHOLE)):
        heads, rank = config.num_attention_heads, config.kv_lora_rank
        split[name.replace(WHOLE, KEYS)] = (heads * rank, config.qk_nope_head_dim)
        split[name.replace(WHOLE, VALUES)] = (heads * config.v_head_dim, rank)
    return split


def in_either_form(values: Values, config: Any) -> Values:
    """A model's values, with the form that it does not have made from the one that it has."""
    is_split = getattr(config, "split_kv_b", False)

    def heads(name: str, rows: int) -> Iterator[torch.Tensor]:
        return regrouped(values(name), [rows * config.kv_lora_rank] * config.num_attention_heads)

    def either(name: str) -> Iterator[torch.Tensor]:
        if is_split and name.endswith(WHOLE):
            keys = heads(name.replace(WHOLE, KEYS), config.qk_nope_head_dim)
            for key, value in zip(keys, heads(name.replace(WHOLE, VALUES), config.v_head_dim), strict=True):
                yield key.view(config.kv_lora_rank, -1).T
                yield value.view(-1, config.kv_lora_rank)
        elif not is_split and name.endswith((KEYS, VALUES)):
            sizes = [config.qk_nope_head_dim, config.v_head_dim]
            for head in heads(name.replace(KEYS, WHOLE).replace(VALUES, WHOLE), sum(sizes)):
                key, value = head.view(-1, config.kv_lora_rank).split(sizes)
                yield key.T if name.endswith(KEYS) else value
        else:
            yield from values(name)

    return either
