"""Attention to one block on the CPU: potluck's kernel for one token, and torch's fused one for more."""

import ctypes
from collections.abc import Iterable

import torch
from torch.nn import functional

from potluck.backends.cpu.jit import get_kernel
from potluck.backends.generic.attention import BlockAttention, Rule, suits_fused_kernels

_PIECE_TOKENS = 256
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # no other fused CPU kernel gives log-sum-exp


class CpuAttention(BlockAttention):
    def token(
        self, query: torch.Tensor, groups: int, row_values: int, rule: Rule, blocks: Iterable[tuple[torch.Tensor, bool]]
    ) -> torch.Tensor | None:
        """The kernel reads the KV cache in memory order."""
        _, heads, size = query.shape
        if size % 16 or row_values != 2 * groups * size or rule.softcap is not None or rule.sinks is not None:
            return None
        query = query.contiguous()
        out, state = torch.empty(1, heads, size), torch.empty(2, heads)
        scale = ctypes.c_float(rule.scale)
        inputs = (query.data_ptr(), heads, groups, size, ctypes.addressof(scale))
        for index, (data, is_last) in enumerate(blocks):
            rows = (data.data_ptr(), *data.shape)
            get_kernel("attention").run(*inputs, *rows, out.data_ptr(), state.data_ptr(), index == 0, is_last)
        return out

    def piece_tokens(self, query: torch.Tensor, values: torch.Tensor, rule: Rule, size_bytes: int) -> int:
        if suits_fused_kernels(query, values, rule):  # which keeps no scores, so only the mask takes memory
            return min(_PIECE_TOKENS, size_bytes // (4 * values.shape[2]))
        return super().piece_tokens(query, values, rule, size_bytes)

    def whole(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, rule: Rule
    ) -> torch.Tensor:
        if not suits_fused_kernels(query, values, rule):
            return super().whole(query, keys, values, mask, rule)
        sees = None if mask is None else mask == 0
        return functional.scaled_dot_product_attention(*_expanded(query, keys, values), sees, scale=rule.scale)

    def causal(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: Rule) -> None:
        return None

    def part(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, rule: Rule
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not suits_fused_kernels(query, values, rule):
            return super().part(query, keys, values, mask, rule)
        return _flash(*_expanded(query, keys, values), attn_mask=mask, scale=rule.scale)


def _expanded(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    shape = (-1, query.shape[1], -1, -1)
    return query, keys.expand(shape), values.expand(shape)
