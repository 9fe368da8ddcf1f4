"""ggml's IQ formats as levels and scales, in torch. A level comes from a table or a grid."""

from functools import cache

import torch

from potluck.backends.generic.bits import Unpacked, constant, fields, fields_in_order, numbers
from potluck.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_LEVELS, IQ4_XS, Format, grid_of

_UNITS = {IQ3_S: 1.0, IQ3_XXS: 1 / 4, IQ2_S: 1 / 8, IQ2_XS: 1 / 8, IQ2_XXS: 1 / 8}  # of a scale


def unpack_iq4(blocks: torch.Tensor, format: Format) -> Unpacked:
    places = fields(blocks[:, -format.block // 2 :].unflatten(1, (-1, 16)), 4)
    scales = numbers(blocks[:, :2]).float()
    if format == IQ4_XS:
        whole = fields_in_order(blocks[:, 4:8], 4).add_(fields_in_order(blocks[:, 2:4], 2), alpha=16)
        scales = whole.view(torch.int8).sub_(32) * scales
    levels = constant(IQ4_LEVELS, torch.int8, blocks.device).index_select(0, places.int().flatten())
    return levels.view(places.shape), scales[..., None], None


def unpack_grid(blocks: torch.Tensor, format: Format) -> Unpacked:
    places, negative, stored = _grid_fields(blocks, format)
    magnitudes = _grid(format, blocks.device).index_select(0, places.flatten()).view(*stored.shape, -1)
    levels = torch.where(negative.view(magnitudes.shape).bool(), -magnitudes, magnitudes)
    return levels, ((2 * stored + 1) * numbers(blocks[:, :2]).float().mul_(_UNITS[format]))[..., None], None


def _grid_fields(blocks: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The places in the grid, a sign bit for each weight, and the 4-bit scales."""
    if format in (IQ3_S, IQ2_S):
        low, start, bits = (blocks[:, 2:66], 74, 1) if format == IQ3_S else (blocks[:, 2:34], 34, 2)
        places = low.int().add_(fields_in_order(blocks[:, 66:74], bits), alpha=256)
        return places, fields_in_order(blocks[:, start : start + 32], 1), fields_in_order(blocks[:, -4 * bits :], 4)
    if format == IQ2_XS:
        low, high = blocks[:, 2:66].unflatten(1, (32, 2)).unbind(2)
        signs = _with_parity(fields(high[..., None], 1)[..., 1:])
        return low.int().add_(high & 1, alpha=256), signs, fields_in_order(blocks[:, 66:], 4)
    if format == IQ3_XXS:
        low, words = blocks[:, 2:66], blocks[:, 66:].unflatten(1, (8, 4))
    else:
        low, words = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return low.int(), _with_parity(fields_in_order(words, 1)[..., :28].unflatten(2, (4, 7))), words[..., 3] >> 4


def _with_parity(sevens: torch.Tensor) -> torch.Tensor:
    return torch.cat([sevens, sevens.sum(-1, keepdim=True, dtype=torch.uint8) & 1], dim=-1)


@cache
def _grid(format: Format, device: torch.device) -> torch.Tensor:
    return torch.tensor(grid_of(format), dtype=torch.int8, device=device)
