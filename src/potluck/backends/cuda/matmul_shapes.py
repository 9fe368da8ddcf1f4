"""How much of a matmul one program takes. Each shape is a compilation that a user waits for, so there are few."""

from dataclasses import dataclass

import torch

from potluck.formats import Format

_VECTOR_TOKENS = 2


@dataclass(frozen=True)
class Shape:
    tokens: int
    rows: int
    depth: int  # columns in a step; for one token, the threads that share them
    warps: int = 4
    stages: int = 1


def for_parts(tokens: int, columns: int, format: Format, dtype: torch.dtype) -> Shape:
    if tokens <= _VECTOR_TOKENS:
        return _for_vector(columns, format)
    return Shape(16 if tokens <= 16 else 64, 32, 128)


def for_experts(pairs: int, columns: int, format: Format, dtype: torch.dtype) -> Shape:
    return _for_vector(columns, format) if pairs == 1 else Shape(pairs, 32, 128)


def for_transposed(tokens: int, dtype: torch.dtype) -> Shape:
    return Shape(64, 32, 128)


def pairs_in_block(pairs: int, experts: int) -> int:
    return 16 if pairs <= 16 * experts else 64


def _for_vector(columns: int, format: Format) -> Shape:
    return Shape(1, 8, 128)

