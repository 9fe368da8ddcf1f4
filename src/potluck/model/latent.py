"""Latent attention (MLA) that leaves the KV cache compressed.

The stock layer expands each token's latent vector into keys and values for every head. Here that matrix moves to the
other side of both products: its key rows multiply the queries, all heads attend to the latent vectors themselves,
and its value rows multiply the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from potluck.model.grouped import multiply_groups
from potluck.model.structure import is_latent


class SplitExpansion(nn.Module):
    """`kv_b_proj` as llama.cpp stores it: each head's key rows transposed, and the value rows apart."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.heads, rank = attention.num_heads, attention.kv_lora_rank
        self.k_b: Any = nn.Linear(attention.qk_nope_head_dim, self.heads * rank, bias=False, device="meta")
        self.v_b: Any = nn.Linear(rank, self.heads * attention.v_head_dim, bias=False, device="meta")

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        rows = latent.flatten(0, -2)
        keys = _by_head(self.k_b, rows[:, None].expand(-1, self.heads, -1), transposed=True)
        values = self.v_b(rows).unflatten(1, (self.heads, -1))
        return torch.cat([keys, values], dim=2).view(*latent.shape[:-1], -1)


def split_expansions(model: nn.Module) -> None:
    for attention in [module for module in model.modules() if is_latent(module)]:
        attention.kv_b_proj = SplitExpansion(attention).requires_grad_(False)


def attend_latent(attention: Any, query: torch.Tensor, attend: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The output for (tokens, heads, size). `attend` takes queries in the latent space, and gives results in it."""
    plain, rotary = query.tensor_split([attention.qk_nope_head_dim], dim=2)
    expansion = attention.kv_b_proj
    if isinstance(expansion, SplitExpansion):
        attended = attend(torch.cat([_by_head(expansion.k_b, plain), rotary], dim=2))
        return _by_head(expansion.v_b, attended)
    weights, matrix, lora = expansion.weights, expansion.matrix, expansion.lora
    # A head's key rows and value rows lie together, so the matrix is read once and held.
    keeps = weights.pager_in_use.keeps
    tiles = [(tile, data if keeps(tile) else data.clone()) for tile, data in weights.read(matrix)]
    key_rows = range(plain.shape[2])
    value_rows = range(key_rows.stop, key_rows.stop + attention.v_head_dim)
    attended = attend(torch.cat([multiply_groups(weights, matrix, tiles, plain, key_rows, True, lora), rotary], dim=2))
    return multiply_groups(weights, matrix, tiles, attended, value_rows, False, lora)


def _by_head(linear: Any, x: torch.Tensor, transposed: bool = False) -> torch.Tensor:
    tiles = linear.weights.read(linear.matrix)
    return multiply_groups(linear.weights, linear.matrix, tiles, x, None, transposed, linear.lora)
