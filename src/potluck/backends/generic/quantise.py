"""Rows of weights to and from block formats, in torch, on any device."""

from functools import cache

import torch

from potluck.formats import (
    AFFINE_FORMATS,
    E4M3,
    FP8,
    HEAD_BYTES,
    HEADED_FORMATS,
    MXFP4,
    MXFP4_PAIRS,
    NF4,
    NVFP4_PAIRS,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_K,
    Q6_K,
    Q8_0,
    TABLES,
    Format,
)

_EXPANDED_VALUES = 1 << 17  # at a time: the gguf package takes tens of bytes for each
_UNPACKED = (
    Q8_0,
    Q4_0,
    Q5_0,
    Q4_K,
    Q5_K,
    Q6_K,
    MXFP4,
    MXFP4_PAIRS,
    NF4,
    FP8,
    *HEADED_FORMATS,
)  # in torch, on any device
_Unpacked = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # levels, and their float32 scales and offsets


def dtype_of(format: Format) -> torch.dtype:
    return getattr(torch, format.name)


def quantise(values: torch.Tensor, format: Format) -> torch.Tensor:
    """The bytes that ggml's reference code gives for these values, in Q8_0 or Q4_0."""
    blocks = values.reshape(-1, format.block).float()
    if format == Q4_0:
        scale = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
        levels = (blocks * _inverse(scale)).add_(8.5).clamp_(max=15).to(torch.uint8)
        body = levels[:, :16] | (levels[:, 16:] << 4)
    else:
        scale = blocks.abs().amax(1, keepdim=True) / 127
        levels = blocks * _inverse(scale)
        whole = levels.trunc()
        body = whole.add_(levels.sub_(whole).mul_(2).trunc_()).to(torch.int8).view(torch.uint8)  # halves go away from 0
    return torch.cat([scale.half().view(torch.uint8), body], dim=1).flatten()


def dequantise(data: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
    """The values in some bytes, flat."""
    if not format.quantised:
        return data.view(dtype_of(format)).to(dtype)
    blocks = data.view(-1, format.block_bytes)
    if format not in _UNPACKED:
        return _expand(blocks, format).to(data.device, dtype)
    levels, scales, offsets = _unpack(blocks, format)
    if dtype == torch.float32:  # in place, as a CPU would make a second copy to mix dtypes
        values = levels.float().mul_(scales)
        return (values if offsets is None else values.add_(offsets)).flatten()
    # An accelerator converts as it reads and writes, so the values cross its memory once, and are rounded once.
    values = levels.new_empty(levels.shape, dtype=dtype)
    if offsets is None:
        return torch.mul(levels, scales, out=values).flatten()
    return torch.addcmul(offsets, levels, scales, out=values).flatten()


def _unpack(blocks: torch.Tensor, format: Format) -> _Unpacked:
    if format == Q8_0:
        return blocks[:, 2:].view(torch.int8), _numbers(blocks[:, :2]).float(), None
    if format == Q4_0:
        scales = _numbers(blocks[:, :2]) * _constant((1, 1 / 16), torch.float32, blocks.device)
        return _nibbles_in_place(blocks[:, 2:]), scales[..., None], scales[:, :1, None] * -8
    if format == Q5_0:
        levels = _fields(blocks[:, 6:], 4).add_(_fields(blocks[:, 2:6, None], 1).flatten(1), alpha=16)
        scales = _numbers(blocks[:, :2]).float()
        return levels, scales, scales * -16
    if format in (Q4_K, Q5_K):
        return _unpack_q4_k(blocks, fifth_bits=format == Q5_K)
    if format == Q6_K:
        low, high = blocks[:, :128].unflatten(1, (2, 64)), blocks[:, 128:192].unflatten(1, (2, 32))
        levels = _fields(low, 4).add_(_fields(high, 2), alpha=16).view(torch.int8).sub_(32)
        scales = blocks[:, 192:208].view(torch.int8) * _numbers(blocks[:, 208:]).float()
        return levels.view(-1, 16, 16), scales[..., None], None
    if format in HEADED_FORMATS:
        return _unpack_headed(blocks[:, :HEAD_BYTES], blocks[:, HEAD_BYTES:], format)
    if format == FP8:  # its bits, moved into a float16, are 256 times too small
        bits = blocks[:, 4:].view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
        return bits.view(torch.float16), _numbers(blocks[:, :4], torch.float32) * 256, None
    pairs = _pairs(format, blocks.device).index_select(0, blocks[:, -16:].int().flatten()).view(-1, 16, 2)
    scales = _numbers(blocks[:, :4], torch.float32) if format == NF4 else blocks[:, :1].float().sub_(127).exp2_()
    return pairs.mT if format == MXFP4 else pairs, scales[..., None], None


def _unpack_headed(head: torch.Tensor, body: torch.Tensor, format: Format) -> _Unpacked:
    factors = _numbers(head, torch.float32)
    if format == NVFP4_PAIRS:
        values = _pairs(format, body.device).index_select(0, body.int().flatten()).view(-1, 4, 16)
        scales = _constant(E4M3, torch.float32, body.device)[head[:, 4:].int()] * factors[:, :1]
        return values, scales[..., None], None
    levels = body.view(torch.int8) if format in AFFINE_FORMATS[8] else _fields(body[..., None], 4).flatten(1)
    return levels, factors[:, :1], factors[:, 1:]


def _unpack_q4_k(blocks: torch.Tensor, fifth_bits: bool) -> _Unpacked:
    body = blocks[:, -128:].unflatten(1, (4, 32))
    if fifth_bits:
        levels = _fields(body, 4).flatten(1).add_(_fields(blocks[:, 16:48], 1), alpha=16)
    else:
        levels = _nibbles_in_place(body)
    whole = blocks[:, 4:12].unflatten(1, (2, 4))
    shared = _fields(blocks[:, 12:16], 4).view(-1, 2, 4).add_(whole >> 6, alpha=16)
    units = _constant(((1, 1 if fifth_bits else 1 / 16) * 4, (-1,) * 8), torch.float32, blocks.device)
    factors = (_numbers(blocks[:, :4])[..., None] * units).mul_(torch.cat([whole & 63, shared], dim=2))
    return levels.view(-1, 8, 32), factors[:, 0, :, None], factors[:, 1, :, None]


def _fields(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The lowest bits of all the bytes along the last axis, then the next, and so on."""
    shifts = _constant(tuple(range(0, 8, bits)), torch.uint8, packed.device)
    return (packed[..., None, :] >> shifts[:, None]).contiguous().bitwise_and_((1 << bits) - 1).flatten(-2)


def _nibbles_in_place(packed: torch.Tensor) -> torch.Tensor:
    """The low halves of the bytes along the last axis, and on a new axis before it 16 times the high halves."""
    return packed[..., None, :] & _constant((0x0F, 0xF0), torch.uint8, packed.device)[:, None]


def _numbers(data: torch.Tensor, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    is_aligned = data.storage_offset() % dtype.itemsize == 0
    return (data if is_aligned else data.clone(memory_format=torch.contiguous_format)).view(dtype)


@cache
def _constant(values: tuple[object, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Kept, as copying it to a card waits for the card."""
    return torch.tensor(values, dtype=dtype, device=device)


@cache
def _pairs(format: Format, device: torch.device) -> torch.Tensor:
    """The two values that each byte stands for."""
    pairs = [(high, low) if format == NF4 else (low, high) for high in TABLES[format] for low in TABLES[format]]
    return torch.tensor(pairs, dtype=torch.float32 if format == NF4 else torch.float16, device=device)


def _expand(blocks: torch.Tensor, format: Format) -> torch.Tensor:
    import gguf

    kind, values = gguf.GGMLQuantizationType[format.name.upper()], torch.empty(len(blocks), format.block)
    step = _EXPANDED_VALUES // format.block
    for part, target in zip(blocks.cpu().split(step), values.split(step), strict=True):
        target.copy_(torch.from_numpy(gguf.dequantize(part.numpy(), kind)))
    return values.flatten()


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    return torch.where(scale == 0, 0, 1 / scale)
