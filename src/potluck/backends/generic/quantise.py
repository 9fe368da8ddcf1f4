"""Rows of weights to and from block formats, in torch, on any device."""

import torch

from potluck.formats import FP8, FUSED_FORMATS, MXFP4, NF4, Q4_0, Q5_0, Q5_K, Q6_K, Q8_0, TABLES, Format

_EXPANDED_VALUES = 1 << 17  # at a time: the gguf package takes tens of bytes for each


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
    if format not in FUSED_FORMATS:
        return _expand(blocks, format).to(data.device, dtype)
    if format == Q8_0:
        return blocks[:, 2:].view(torch.int8).to(dtype).mul_(_scale(blocks, 0)).flatten()
    if format == Q4_0:
        return _fields(blocks[:, 2:], 4).to(dtype).sub_(8).mul_(_scale(blocks, 0)).flatten()
    values = _k_quant_values(blocks, format) if format.block > 32 else _short_values(blocks, format)
    return values.flatten().to(dtype)


def _short_values(blocks: torch.Tensor, format: Format) -> torch.Tensor:
    if format == Q5_0:
        levels = _fields(blocks[:, 6:], 4) | _fields(blocks[:, 2:6, None], 1).flatten(1) << 4
        return levels.float().sub_(16).mul_(_scale(blocks, 0))
    if format == FP8:  # its bits, moved into a float16, are 256 times too small
        halves = (blocks[:, 4:].view(torch.int8).short() << 7 & ~0x4000).view(torch.float16)
        return halves.float().mul_(256).mul_(_scale(blocks, 0, torch.float32))
    body = blocks[:, -16:]
    places = _fields(body if format == MXFP4 else body[..., None], 4)
    values = torch.tensor(TABLES[format], device=blocks.device)[(places.flip(-1) if format == NF4 else places).int()]
    scale = _scale(blocks, 0, torch.float32) if format == NF4 else (blocks[:, :1].float() - 127).exp2()
    return values.flatten(1).mul_(scale)


def _k_quant_values(blocks: torch.Tensor, format: Format) -> torch.Tensor:
    if format == Q6_K:
        low = blocks[:, :128].unflatten(1, (2, 64))
        high = blocks[:, 128:192].unflatten(1, (2, 32))
        levels = (_fields(low, 4) | _fields(high, 2) << 4).view(-1, 16, 16)
        scales = blocks[:, 192:208].view(torch.int8) * _scale(blocks, 208).float()
        return levels.float().sub_(32).mul_(scales[..., None])
    levels = _fields(blocks[:, -128:].unflatten(1, (4, 32)), 4).view(-1, 8, 32)
    if format == Q5_K:
        levels |= _fields(blocks[:, 16:48], 1).view(-1, 8, 32) << 4
    whole = blocks[:, 4:12].unflatten(1, (2, 4))
    shared = _fields(blocks[:, 12:16], 4).view(-1, 2, 4)
    factors = torch.cat([whole & 63, shared | whole >> 6 << 4], dim=2).float()[..., None]
    scales, minimums = (factors[:, which] * _scale(blocks, 2 * which)[..., None] for which in (0, 1))
    return levels.float().mul_(scales).sub_(minimums)


def _fields(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The lowest bits of all the bytes along the last axis, then the next, and so on."""
    return torch.cat([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-1)


def _scale(blocks: torch.Tensor, start: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return blocks[:, start : start + dtype.itemsize].clone(memory_format=torch.contiguous_format).view(dtype)


def _expand(blocks: torch.Tensor, format: Format) -> torch.Tensor:
    import gguf

    kind, values = gguf.GGMLQuantizationType[format.name.upper()], torch.empty(len(blocks), format.block)
    step = _EXPANDED_VALUES // format.block
    for part, target in zip(blocks.cpu().split(step), values.split(step), strict=True):
        target.copy_(torch.from_numpy(gguf.dequantize(part.numpy(), kind)))
    return values.flatten()


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    return torch.where(scale == 0, 0, 1 / scale)
