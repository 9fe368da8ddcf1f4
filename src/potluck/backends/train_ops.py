"""What a backend supplies for training a llama-shaped layer: the operations between its matmuls, both ways."""

from collections.abc import Callable
from typing import Protocol

import torch

Tensors = tuple[torch.Tensor, ...]
Taped = Callable[[int, Callable[[], Tensors]], Tensors]  # gives this many results of a function, perhaps from a tape


class TrainOps(Protocol):
    """Arguments are contiguous and stay unchanged. Each `grad` is the gradient of the forward operation's result."""

    def add(self, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor: ...

    def norm(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        """RMSNorm over the last dimension."""

    def norm_backward(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, grad: torch.Tensor) -> torch.Tensor:
        """The gradient of x."""

    def rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, inverse: bool) -> torch.Tensor:
        """RoPE of (tokens, heads, size), by tables of (tokens, size). The inverse is also the backward operation."""

    def swiglu(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor: ...

    def swiglu_backward(self, gate: torch.Tensor, up: torch.Tensor, grad: torch.Tensor) -> Tensors:
        """The gradients of gate and up."""
