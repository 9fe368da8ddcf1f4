"""Matmuls on a card that read tiles as they are stored. None waits or uploads, so all can be captured in a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda import matmul_kernels, matmul_shapes
from potluck.backends.cuda.matmul_shapes import Shape
from potluck.backends.cuda.matmul_trial import make_trial
from potluck.backends.generic.matmul import Part
from potluck.formats import FUSED_FORMATS, NF4, TABLES, Format

FEW_TOKENS = 64  # up to here a launch costs more than the library's GEMM can gain
_PARTS = 3  # in one launch
_UNSORTED_PAIRS = 16


@dataclass(frozen=True)
class Grouping:
    """The pairs of a token and one of its experts."""

    ids: torch.Tensor  # (tokens, k)
    slots: torch.Tensor | None  # (blocks, pairs): one expert's in each block, and then -1. None if there are few


class MatmulKernels:
    def __init__(self, card: Accelerator) -> None:
        self._card = card
        self._table = card.upload(torch.tensor(TABLES[NF4], dtype=torch.float32))
        self._taken: dict[tuple[Format, int, torch.dtype], bool] = {}

    def takes(self, format: Format, columns: int, dtype: torch.dtype) -> bool:
        """Whether the other methods may be given such weights and activations. The first call may try them out."""
        key = format, columns, dtype
        if key not in self._taken:
            dtypes = (
                (torch.float32, torch.float16, torch.bfloat16)
                if self._card.has_bf16
                else (torch.float32, torch.float16)
            )
            supported = format in FUSED_FORMATS and columns % format.block == 0 and dtype in dtypes
            path = f"matmul of {str(dtype).removeprefix('torch.')} with {columns} columns of {format.name}"
            self._taken[key] = supported and self._card.trusts(path, partial(make_trial, self, self._card, *key))
        return self._taken[key]

    def multiply(self, x: torch.Tensor, parts: Sequence[Part], out: torch.Tensor) -> None:
        """Write x @ W.T into each part's columns of `out`, which has x's dtype or float32. x is contiguous."""
        for format, run in groupby(parts, lambda part: part.format):
            alike = list(run)
            if len(x) > FEW_TOKENS and alike[0].holds(x.dtype) and out.dtype == x.dtype:
                for part in alike:
                    torch.mm(x, part.values(x.dtype).T, out=out[:, part.span])
            else:
                for start in range(0, len(alike), _PARTS):
                    self._multiply_together(x, format, alike[start : start + _PARTS], out)

    def multiply_transposed(self, x: torch.Tensor, part: Part, out: torch.Tensor) -> None:
        """Add the part's columns of x, times W, to `out`."""
        inputs = x[:, part.span]
        if part.holds(x.dtype) and out.dtype == x.dtype:
            out.addmm_(inputs, part.values(x.dtype))
            return
        tokens, columns = out.shape
        shape = matmul_shapes.for_transposed(tokens, x.dtype)
        grid = -(-tokens // shape.tokens), -(-columns // shape.depth)
        arguments = inputs, out, part.data, self._table, part.rows, tokens, columns, x.stride(0), out.stride(0)
        self._launch(matmul_kernels.multiply_transposed, grid, arguments, part.format, shape)

    def group(self, ids: torch.Tensor, experts: int) -> Grouping:
        """Sort pairs by expert, if experts have enough of them to share the reading of their weights."""
        ids, pairs = ids.contiguous(), ids.numel()
        if pairs <= max(experts, _UNSORTED_PAIRS):
            return Grouping(ids, None)
        size = matmul_shapes.pairs_in_block(pairs, experts)
        slots = ids.new_empty((pairs // size + experts, size), dtype=torch.int32)
        self._card.launch(matmul_kernels.sort_pairs, (experts,), ids, slots, pairs, TOKENS=size, STEP=1024)
        return Grouping(ids, slots)

    def multiply_experts(
        self,
        x: torch.Tensor,
        grouping: Grouping,
        addresses: torch.Tensor,
        format: Format,
        rows: int,
        out: torch.Tensor,
        per_token: bool,
    ) -> None:
        """Write a row of `out` for each pair: its input times each of its expert's tiles, side by side.

        `addresses` is (experts, tiles), and where it holds 0 the result is zeros. x has a row for each token if
        `per_token`, and else for each pair.
        """
        ids, slots, columns = grouping.ids, grouping.slots, x.shape[1]
        blocks, size = (ids.numel(), 1) if slots is None else slots.shape
        shape = matmul_shapes.for_experts(size, columns, format, x.dtype)
        grid = blocks, -(-rows // shape.rows), addresses.shape[1]
        sizes = rows, columns, ids.shape[1] if per_token else 1, addresses.stride(0), out.stride(0)
        arguments = x, out, ids, slots, addresses, self._table, *sizes
        self._launch(matmul_kernels.multiply_experts, grid, arguments, format, shape)

    def _multiply_together(self, x: torch.Tensor, format: Format, parts: list[Part], out: torch.Tensor) -> None:
        tokens, columns = x.shape
        shape = matmul_shapes.for_parts(tokens, columns, format, x.dtype)
        blocks = sum(-(-part.rows // shape.rows) for part in parts) * -(-tokens // shape.tokens)
        parts = parts + [Part(self._table.view(torch.uint8), format, 0, 0)] * (_PARTS - len(parts))
        data, rows, firsts = zip(*((part.data, part.rows, part.first) for part in parts), strict=True)
        arguments = x, out, *data, self._table, *rows, *firsts, tokens, columns, out.stride(0)
        self._launch(matmul_kernels.multiply_parts, (blocks,), arguments, format, shape)

    def _launch(self, kernel: Any, grid: Sequence[int], arguments: Sequence[Any], format: Format, shape: Shape) -> None:
        self._card.launch(
            kernel,
            grid,
            *arguments,
            FORMAT=format.name,
            BYTES=format.size_bytes(256),
            TOKENS=shape.tokens,
            ROWS=shape.rows,
            DEPTH=shape.depth,
            num_warps=shape.warps,
            num_stages=shape.stages,
        )
