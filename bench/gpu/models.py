"""Checkpoints with random weights, written as fast as the disk takes them: each tensor is a stretch of a small pool.

Matrices keep their input's scale, and those that write to the residual stream are smaller, as GPT-2 starts them. So
logits have a deviation near 1, and each token takes its own route. Embeddings share a small mean, which gives each
expert's logit the constant that `bench.routing` describes.
"""

import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np
import torch

from bench import routing
from bench.gpu.setting import Row
from bench.shapes import Shape, lay_out_folder, lay_out_gguf
from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import BF16, Q4_K, Format

_POOL_BLOCKS, _POOL_VALUES = 160_001, 4_000_037  # primes above any number of rows, so that no two rows are equal
_EMBEDDING_MEAN = 0.125
_RESIDUAL = ("attn_output", "ffn_down", "o_proj", "down_proj")


def write(row: Row, folder: Path) -> Path:
    """The checkpoint appears only once it is whole, as a hole would read as zeros."""
    path = row.path(folder)
    partial = path.with_name(f"partial-{path.name}")
    _fill(lay_out_gguf(partial, row.shape) if row.is_gguf else lay_out_folder(partial, row.shape), row.shape)
    return partial.rename(path)


def _fill(tensors: list[StoredTensor], shape: Shape) -> None:
    generator = torch.Generator().manual_seed(0)
    for path in dict.fromkeys(tensor.path for tensor in tensors):
        with path.open("r+b") as file:
            for tensor in (one for one in tensors if one.path == path):
                file.seek(tensor.offset)
                file.writelines(_pieces(tensor, shape, generator))
            file.flush()
            os.fsync(file.fileno())  # or a timed row would wait for the disk


def _pieces(tensor: StoredTensor, shape: Shape, generator: torch.Generator) -> Iterable[np.ndarray]:
    if len(tensor.shape) == 1:
        values = 1 + 0.1 * torch.randn(tensor.shape, generator=generator)
        yield values.to(getattr(torch, tensor.format.name)).view(torch.uint8).numpy()
    elif "ffn_gate_inp" in tensor.name:
        noise = torch.randn(tensor.shape, generator=generator) / math.sqrt(shape.width)
        constants = routing.preferences(shape.experts, shape.top_k, generator)[:, None]
        yield (noise - noise.mean(1, keepdim=True) + constants / _EMBEDDING_MEAN / shape.width).numpy()
    else:
        pool = _pool(tensor.format, *_spread_and_mean(tensor, shape))
        start = int(torch.randint(len(pool), (), generator=generator))
        left = tensor.size_bytes // tensor.format.block_bytes
        while left:
            piece = pool[start : start + left]
            yield piece
            start, left = 0, left - len(piece)


def _spread_and_mean(tensor: StoredTensor, shape: Shape) -> tuple[float, float]:
    if "emb" in tensor.name:
        return 1.0, _EMBEDDING_MEAN
    depth = 2 * shape.layers if any(part in tensor.name for part in _RESIDUAL) else 1
    return 1 / math.sqrt(tensor.shape[-1] * depth), 0.0


@functools.cache
def _pool(format: Format, spread: float, mean: float) -> np.ndarray:
    """(blocks, bytes)."""
    random = np.random.default_rng(0)
    if format == BF16:
        values = torch.from_numpy(random.normal(mean, spread, (_POOL_VALUES, 1)))
        return values.bfloat16().view(torch.uint8).numpy()
    blocks = random.integers(256, size=(_POOL_BLOCKS, format.block_bytes), dtype=np.uint8)

    def scale(factor: float, shift: float) -> None:
        if format == Q4_K:  # a value is factor * scale * level - second factor * minimum, with means 31.5, 7.5, 31.5
            blocks[:, :4] = np.array([factor, 7.5 * factor - shift / 31.5], np.float16).view(np.uint8)
        else:
            blocks[:, -2:] = np.array([factor], np.float16).view(np.uint8)

    scale(1, 0)
    scale(spread / gguf.dequantize(blocks[:4096], gguf.GGMLQuantizationType[format.name.upper()]).std(), mean)
    return blocks
