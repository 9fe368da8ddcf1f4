"""The allocator of large float32 results for training's kernels. A caller with buffers to reuse sets `source`."""

import math
from collections.abc import Callable
from contextvars import ContextVar

import torch

_LARGE_VALUES = 1 << 18
source: ContextVar[Callable[[tuple[int, ...]], torch.Tensor]] = ContextVar("source", default=torch.empty)


def empty(*shape: int) -> torch.Tensor:
    return source.get()(shape) if math.prod(shape) >= _LARGE_VALUES else torch.empty(shape)
