"""Matmuls in which each group of a matrix's rows, such as one attention head's, has an input of its own."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from potluck.memory.tiles import Matrix, Tile
from potluck.model.lora import Lora

if TYPE_CHECKING:
    from potluck.model.weights import Weights


def is_grouped(module: torch.nn.Module) -> bool:
    """Whether it is a linear layer whose input is (..., groups, width)."""
    return isinstance(module, torch.nn.Linear) and hasattr(module, "n_groups") and module.bias is None


def multiply_groups(
    weights: "Weights",
    matrix: Matrix,
    tiles: Iterable[tuple[Tile, torch.Tensor]],
    x: torch.Tensor,
    rows: range | None = None,
    transposed: bool = False,
    lora: Lora | None = None,
) -> torch.Tensor:
    """x[:, g] @ W[g].T, or x[:, g] @ W[g], for x as (tokens, groups, width). W[g] is these `rows` of group g."""
    groups = x.shape[1]
    size = matrix.rows // groups
    rows = rows or range(size)
    inputs = x.to(weights.device, weights.dtype).transpose(0, 1).contiguous()
    matmuls = [weights.matmul(own, len(rows), matrix.columns, transposed) for own in inputs]
    for tile, data in tiles:
        count = tile.stored.shape[0]
        row_bytes = len(data) // count
        for group in range(tile.first // size, -(-(tile.first + count) // size)):
            top = group * size + rows.start - tile.first  # where this group's rows start, in the tile
            first, stop = max(top, 0), min(top + len(rows), count)
            if first < stop:
                own = data[first * row_bytes : stop * row_bytes]
                matmuls[group].add(own, tile.stored.format, first - top, stop - first)
    out = torch.stack([matmul.out for matmul in matmuls], dim=1).to(x)
    if lora:
        a, b = lora.A.to(x), lora.B.to(x).unflatten(0, (groups, size))[:, rows.start : rows.stop]
        change = torch.einsum("tgo,gor->tgr", x, b) @ a if transposed else torch.einsum("tgr,gor->tgo", x @ a.T, b)
        out.add_(change, alpha=lora.scale)
    return out
