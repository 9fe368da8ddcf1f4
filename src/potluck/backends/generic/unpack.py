"""Blocks as levels, scales and offsets, in torch, on any device. `potluck.formats` gives the layouts."""

from functools import cache

import torch

from potluck.backends.generic.bits import Unpacked, constant, fields, fields_in_order, numbers
from potluck.backends.generic.unpack_iq import unpack_grid, unpack_iq4
from potluck.formats import (
    AFFINE_FORMATS,
    E4M3,
    FP8,
    GRID_FORMATS,
    HEAD_BYTES,
    HEADED_FORMATS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NF4,
    NVFP4_PAIRS,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    TABLES,
    Format,
)


def unpack(blocks: torch.Tensor, format: Format) -> Unpacked:
    if format == Q8_0:
        return blocks[:, 2:].view(torch.int8), numbers(blocks[:, :2]).float(), None
    if format == Q4_0:
        scales = numbers(blocks[:, :2]) * constant((1, 1 / 16), torch.float32, blocks.device)
        return _nibbles_in_place(blocks[:, 2:]), scales[..., None], scales[:, :1, None] * -8
    if format == Q5_0:
        levels = fields(blocks[:, 6:], 4).add_(fields_in_order(blocks[:, 2:6], 1), alpha=16)
        scales = numbers(blocks[:, :2]).float()
        return levels, scales, scales * -16
    if format in (Q4_1, Q5_1):
        levels, factors = fields(blocks[:, -16:], 4), numbers(blocks[:, :4]).float()
        if format == Q5_1:
            levels.add_(fields_in_order(blocks[:, 4:8], 1), alpha=16)
        return levels, factors[:, :1], factors[:, 1:]
    if format == Q2_K:
        levels = fields(blocks[:, 16:80].unflatten(1, (2, 32)), 2).view(-1, 16, 16)
        factors = fields(blocks[:, :16], 4).view(-1, 2, 16) * numbers(blocks[:, 80:]).float()[..., None]
        return levels, factors[:, 0, :, None], -factors[:, 1, :, None]
    if format == Q3_K:
        levels = fields(blocks[:, 32:96].unflatten(1, (2, 32)), 2).flatten(1).add_(fields(blocks[:, :32], 1), alpha=4)
        whole = fields(blocks[:, 96:104], 4).add_(fields(blocks[:, 104:108], 2), alpha=16).view(torch.int8).sub_(32)
        scales = whole * numbers(blocks[:, 108:]).float()
        return levels.view(torch.int8).sub_(4).view(-1, 16, 16), scales[..., None], None
    if format in (IQ4_NL, IQ4_XS):
        return unpack_iq4(blocks, format)
    if format in GRID_FORMATS:
        return unpack_grid(blocks, format)
    if format in (Q4_K, Q5_K):
        return _unpack_q4_k(blocks, fifth_bits=format == Q5_K)
    if format == Q6_K:
        low, high = blocks[:, :128].unflatten(1, (2, 64)), blocks[:, 128:192].unflatten(1, (2, 32))
        levels = fields(low, 4).add_(fields(high, 2), alpha=16).view(torch.int8).sub_(32)
        scales = blocks[:, 192:208].view(torch.int8) * numbers(blocks[:, 208:]).float()
        return levels.view(-1, 16, 16), scales[..., None], None
    if format in HEADED_FORMATS:
        return _unpack_headed(blocks[:, :HEAD_BYTES], blocks[:, HEAD_BYTES:], format)
    if format == FP8:  # its bits, moved into a float16, are 256 times too small
        bits = blocks[:, 4:].view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
        return bits.view(torch.float16), numbers(blocks[:, :4], torch.float32) * 256, None
    pairs = _pairs(format, blocks.device).index_select(0, blocks[:, -16:].int().flatten()).view(-1, 16, 2)
    scales = numbers(blocks[:, :4], torch.float32) if format == NF4 else blocks[:, :1].float().sub_(127).exp2_()
    return pairs.mT if format == MXFP4 else pairs, scales[..., None], None


def _unpack_headed(head: torch.Tensor, body: torch.Tensor, format: Format) -> Unpacked:
    factors = numbers(head, torch.float32)
    if format == NVFP4_PAIRS:
        values = _pairs(format, body.device).index_select(0, body.int().flatten()).view(-1, 4, 16)
        scales = constant(E4M3, torch.float32, body.device)[head[:, 4:].int()] * factors[:, :1]
        return values, scales[..., None], None
    levels = body.view(torch.int8) if format in AFFINE_FORMATS[8] else fields_in_order(body, 4)
    return levels, factors[:, :1], factors[:, 1:]


def _unpack_q4_k(blocks: torch.Tensor, fifth_bits: bool) -> Unpacked:
    body = blocks[:, -128:].unflatten(1, (4, 32))
    if fifth_bits:
        levels = fields(body, 4).flatten(1).add_(fields(blocks[:, 16:48], 1), alpha=16)
    else:
        levels = _nibbles_in_place(body)
    whole = blocks[:, 4:12].unflatten(1, (2, 4))
    shared = fields(blocks[:, 12:16], 4).view(-1, 2, 4).add_(whole >> 6, alpha=16)
    units = constant(((1, 1 if fifth_bits else 1 / 16) * 4, (-1,) * 8), torch.float32, blocks.device)
    factors = (numbers(blocks[:, :4])[..., None] * units).mul_(torch.cat([whole & 63, shared], dim=2))
    return levels.view(-1, 8, 32), factors[:, 0, :, None], factors[:, 1, :, None]


def _nibbles_in_place(packed: torch.Tensor) -> torch.Tensor:
    """The low halves of the bytes along the last axis, and on a new axis before it 16 times the high halves."""
    return packed[..., None, :] & constant((0x0F, 0xF0), torch.uint8, packed.device)[:, None]


@cache
def _pairs(format: Format, device: torch.device) -> torch.Tensor:
    """The two values that each byte stands for."""
    pairs = [(high, low) if format == NF4 else (low, high) for high in TABLES[format] for low in TABLES[format]]
    return torch.tensor(pairs, dtype=torch.float32 if format == NF4 else torch.float16, device=device)
