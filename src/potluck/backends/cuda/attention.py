"""Launching the kernels of paged attention. Grids depend on the number of tokens alone, so graphs can hold them."""

import torch
import triton

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda import attention_kernels as kernels
from potluck.backends.generic.attention import MASKED, BlockAttention, Rule
from potluck.backends.limits import FEW_TOKENS
from potluck.backends.paging import NO_LIMIT, Heads, PagedBatch, Paging, Rotary, Span
from potluck.backends.verdicts import Trial

_MOST_SPLITS = 32
_LARGEST_HEAD, _LARGEST_SHARE = 256, 16
_KEY_BLOCK_BYTES = 16384  # so that keys and values, twice over, fit in the shared memory of any card
_MOVED_WORDS = 1024


class AttentionKernels:
    def __init__(self, card: Accelerator) -> None:
        self._card = card

    def takes(self, heads: Heads, dtype: torch.dtype, rule: Rule) -> bool:
        if heads.size % 16 or heads.size > _LARGEST_HEAD or heads.share > _LARGEST_SHARE:
            return False
        extras = [name for name in ("softcap", "sinks") if getattr(rule, name) is not None]
        path = f"paged attention ({', '.join([str(heads), str(dtype), *extras])})"
        return self._card.trusts(path, lambda: self._trial(heads, dtype, rule))

    def attend(self, query: torch.Tensor, paging: Paging, layer: int, rule: Rule, out: torch.Tensor) -> None:
        """`query` is (tokens, heads * size) with any stride between tokens. `out` is contiguous."""
        heads, tokens = paging.heads, len(query)
        sizes = {"SIZE": heads.size, "PADDED": triton.next_power_of_2(heads.size)}
        splits, partials = 1, None
        if tokens <= FEW_TOKENS:  # too few to fill the card, so the context is split between programs
            programs = heads.groups * triton.cdiv(tokens, heads.item_tokens(tokens))
            splits = max(1, min(_MOST_SPLITS, 2 * self._card.multiprocessors // programs))
            partials = out.new_empty((tokens, heads.count, splits, heads.size + 2), dtype=torch.float32)
        self._card.launch(
            kernels.attend,
            (paging.items, heads.groups, splits),
            *(query, query.stride(0), paging.plan, paging.tree, paging.pages, layer, paging.pages.shape[1]),
            *(rule.window or NO_LIMIT, rule.scale, rule.softcap, rule.sinks, out, partials),
            SHARE=heads.share,
            GROUPS=heads.groups,
            PAGE_ROWS=heads.page_rows,
            QUERIES=heads.queries(tokens),
            **self._tuning(heads.queries(tokens), sizes["PADDED"], query.dtype),
            **sizes,
        )
        if partials is not None:
            grid = (tokens, heads.count)
            self._card.launch(
                kernels.merge_splits, grid, partials, splits, rule.sinks, out, MOST_SPLITS=_MOST_SPLITS, **sizes
            )

    def rotate_and_store(self, qkv: torch.Tensor, rotary: Rotary, paging: Paging, layer: int) -> None:
        """Rotate the queries in the contiguous `qkv`, and append its rotated keys and its values to the KV cache."""
        heads = paging.heads
        self._card.launch(
            kernels.rotate_and_store,
            (len(qkv), heads.count + 2 * heads.groups),
            *(qkv, rotary.cos, rotary.sin, rotary.query_norm, rotary.key_norm, rotary.epsilon),
            *(paging.plan, paging.pages, layer, paging.pages.shape[1]),
            HEADS=heads.count,
            GROUPS=heads.groups,
            SIZE=heads.size,
            PADDED=triton.next_power_of_2(heads.size),
            PAGE_ROWS=heads.page_rows,
            num_warps=1,
        )

    def moves_rows(self) -> bool:
        return self._card.trusts("moving rows of the KV cache", self._moving_trial)

    def move_rows(self, moves: torch.Tensor, row_bytes: int) -> None:
        """`moves` is (lists, rows, 2), in RAM: the addresses of a source and a target. Each list is done in order."""
        grid = (len(moves), triton.cdiv(row_bytes // 2, _MOVED_WORDS))
        on_card = self._card.upload(moves.contiguous())
        self._card.launch(kernels.move_rows, grid, on_card, moves.shape[1], row_bytes // 2, WORDS=_MOVED_WORDS)

    def _tuning(self, queries: int, padded_size: int, dtype: torch.dtype) -> dict[str, int]:
        """Without NVIDIA's tensor cores, a product keeps its operands in registers, and larger blocks would spill."""
        if self._card.has_bf16 and not self._card.is_amd and dtype != torch.float32:
            return {"KEYS": min(64, _KEY_BLOCK_BYTES // (padded_size * dtype.itemsize)), "num_stages": 2}
        return {"KEYS": 16, "num_stages": 1, "num_warps": 8}

    def _moving_trial(self) -> Trial:
        rows = torch.randn(66, 1100, generator=torch.Generator().manual_seed(0)).to(self._card.device)

        def fast(length: int) -> torch.Tensor:
            moved, row_bytes = rows.clone(), rows[0].nbytes
            slots = torch.arange(length)[None, :, None] + torch.tensor([1, 0])
            self.move_rows(moved.data_ptr() + slots * row_bytes, row_bytes)
            return moved[:length]

        return Trial(fast, lambda length: rows[1 : length + 1], 0.0, None)

    def _trial(self, heads: Heads, dtype: torch.dtype, rule: Rule) -> Trial:
        """New tokens after a page of others. The pages lie in reverse order."""
        device, generator, cached = self._card.device, torch.Generator().manual_seed(0), heads.page_rows
        count = triton.cdiv(cached + 65, heads.page_rows)
        rows = torch.randn(count * heads.page_rows, 2, heads.groups, 1, heads.size, generator=generator)
        rows, query = rows.to(device, dtype), torch.randn(65, heads.count * heads.size, generator=generator)
        query, pages = query.to(device, dtype), rows.view(count, -1).flip(0)
        rule = Rule(heads.size**-0.5, None, rule.softcap, rule.sinks)
        batches = {}

        def fast(length: int) -> torch.Tensor:
            if length not in batches:
                addresses = [[[page.data_ptr() for page in reversed(pages.unbind())]]]
                batches[length] = PagedBatch(self._card, heads, 1).upload([Span(cached, length)], addresses)
            out = torch.empty_like(query[:length])
            self.attend(query[:length], batches[length], 0, rule, out)
            return out

        def plain(length: int) -> torch.Tensor:
            own = query[:length].view(length, heads.groups, heads.share, -1).permute(1, 2, 0, 3)
            keys, values = rows[: cached + length].permute(1, 2, 3, 0, 4)
            mask = torch.full((length, cached + length), MASKED, device=device).triu(cached + 1)
            mean, lse = BlockAttention().part(own, keys, values, mask, rule)
            if rule.sinks is not None:
                mean = mean * (lse - rule.sinks.view(heads.groups, -1, 1)).sigmoid()[..., None]
            return mean.permute(2, 0, 1, 3)

        # With so short a context a race would time only Python. The fused layer's race includes these kernels.
        return Trial(fast, plain, 0.05, raced_length=None)
