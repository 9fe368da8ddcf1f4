"""Random weights in every block format, with their values as the format's own makers expand them."""

import gguf
import numpy as np
import torch

from potluck.formats import (
    AFFINE_FORMATS,
    FP8,
    HEADED_FORMATS,
    MXFP4,
    MXFP4_PAIRS,
    NF4,
    NVFP4_PAIRS,
    Q2_K,
    Q3_K,
    Q4_1,
    Q4_K,
    Q5_1,
    Q5_K,
    Q6_K,
    TABLES,
    Format,
)

# Where the float16 factors of ggml's blocks are, if not at the start.
_FACTORS = {Q6_K: (208,), Q2_K: (80, 82), Q3_K: (108,)} | dict.fromkeys((Q4_1, Q5_1, Q4_K, Q5_K), (0, 2))
IQ1_S = Format("iq1_s", 50, 256)  # which has no kernels


def kind_of(format):
    return gguf.GGMLQuantizationType[format.name.upper()]


def random_weights(format, rows, columns, seed=0, spread=1.0):
    """Bytes, as (rows, bytes), and their values, whose deviation is about `spread`."""
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(rows * columns // format.block, format.block_bytes), dtype=np.uint8)
    if format in (MXFP4, MXFP4_PAIRS):
        blocks[:, 0] = random.integers(124, 127, len(blocks)) + round(np.log2(spread))
    elif format in HEADED_FORMATS:
        heads, codes = blocks.view(np.float32), blocks[:, 4:8] % 127
        heads[:, 0] = np.float16(random.uniform(0.5, 1, len(blocks)))
        heads[:, 1] = -heads[:, 0] * random.integers(16, size=len(blocks))
        blocks[:, 4:8] = codes if format == NVFP4_PAIRS else blocks[:, 4:8]
        unit = 2.0 ** round(np.log2(spread / _expand(blocks, format).square().mean().sqrt().item()))
        heads[:, : 1 if format == NVFP4_PAIRS else 2] *= unit
    else:
        dtype, places = (np.float32, (0,)) if format in (NF4, FP8) else (np.float16, _FACTORS.get(format, (0,)))
        blocks[:, 4:][(blocks[:, 4:] & 127 == 127) & (format == FP8)] = 0  # NaN
        factors = random.uniform(0.5, 1, (len(places), len(blocks), 1))
        for _ in range(2):
            for place, own in zip(places, factors.astype(dtype), strict=True):
                blocks[:, place : place + own.itemsize] = own.view(np.uint8)
            factors *= spread / _expand(blocks, format).square().mean().sqrt().item()
    return torch.from_numpy(blocks).view(rows, -1), _expand(blocks, format).view(rows, columns)


def uniform_weights(format):
    """A row of 256 weights for each byte, which fills all of it but the factors. So some rows have extreme levels."""
    blocks = np.arange(256, dtype=np.uint8).repeat(format.size_bytes(256)).reshape(-1, format.block_bytes)
    if format == MXFP4:
        blocks[:, 0] = 120
    else:
        for place in _FACTORS.get(format, (0,)):
            blocks[:, place : place + 2] = np.float16([1 / 256]).view(np.uint8)
    return torch.from_numpy(blocks).view(256, -1), _expand(blocks, format).view(256, 256)


def _expand(blocks, format):
    if format in HEADED_FORMATS:
        head, body = torch.from_numpy(blocks[:, :8].copy()), torch.from_numpy(blocks[:, 8:].copy())
        scales, offsets = head.view(torch.float32).split(1, dim=1)
        levels = (
            body.view(torch.int8) if format in AFFINE_FORMATS[8] else torch.stack([body & 15, body >> 4], 2).flatten(1)
        )
        if format != NVFP4_PAIRS:
            return levels * scales + offsets
        scales = scales * head[:, 4:].view(torch.float8_e4m3fn).float()
        return torch.tensor(TABLES[format])[levels.long()] * scales.repeat_interleave(16, 1)
    if format == MXFP4_PAIRS:
        places = np.stack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=2).reshape(-1, 32)
        return _expand(np.hstack([blocks[:, :1], places[:, :16] | places[:, 16:] << 4]), MXFP4)
    if format not in (NF4, FP8):
        return torch.from_numpy(gguf.dequantize(blocks, kind_of(format)))
    scales, body = torch.from_numpy(blocks[:, :4].copy()).view(torch.float32), torch.from_numpy(blocks[:, 4:].copy())
    if format == FP8:
        return body.view(torch.float8_e4m3fn).float() * scales
    return torch.tensor(TABLES[NF4])[torch.stack([body >> 4, body & 15], dim=2).flatten(1).long()] * scales
