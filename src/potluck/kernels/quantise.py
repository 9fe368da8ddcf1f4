"""Rows of weights to and from ggml's block formats, in torch, on any device."""

import torch

from potluck.formats import Q4_0, Format


def dtype_of(format: Format) -> torch.dtype:
    return getattr(torch, format.name)


def quantise(values: torch.Tensor, format: Format) -> torch.Tensor:
    """The bytes that ggml's reference code gives for these values."""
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


def widen(data: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
    """The values in some bytes, flat."""
    if not format.quantised:
        return data.view(dtype_of(format)).to(dtype)
    blocks = data.view(-1, format.block_bytes)
    scale, body = blocks[:, :2].view(torch.float16), blocks[:, 2:]
    if format == Q4_0:
        return torch.cat([body & 15, body >> 4], dim=1).to(dtype).sub_(8).mul_(scale).flatten()
    return body.view(torch.int8).to(dtype).mul_(scale).flatten()


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    return torch.where(scale == 0, 0, 1 / scale)
