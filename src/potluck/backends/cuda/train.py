"""RMSNorm, RoPE and SwiGLU of a llama-shaped layer, with their gradients, in one launch each.

They compute in float32. Going forward they round where transformers' layers do, so that both give the same numbers
even where attention magnifies the last bit of a key.
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl

from potluck.backends.accelerator import Accelerator
from potluck.backends.train_ops import Tensors

_VALUES = 2048  # that a program takes, unless one row has more


@triton.jit
def _rounded(values, like):
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _load(pointer, inside):
    return tl.load(pointer, inside, other=0.0).to(tl.float32)


@triton.jit
def _block(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows (ROWS, 1) and columns (1, COLUMNS), and which of those places exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(x, weight, out, epsilon, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = _block(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    values = _load(x + at, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    tl.store(out + at, _rounded(values * factor, x) * _load(weight + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    x, weight, grad, out, epsilon, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, inside = _block(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    values = _load(x + at, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    normed = values * factor
    gradient = _load(grad + at, inside) * _load(weight + column, column < WIDTH)
    along = tl.sum(normed * gradient, 1)[:, None] / WIDTH
    tl.store(out + at, (gradient - normed * along) * factor, inside)


@triton.jit(do_not_specialize=["rows"])
def rotary_kernel(x, cos, sin, out, sign, heads, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A row is one head of one token, and WIDTH is half of its size."""
    row, column, inside = _block(rows, WIDTH, ROWS, COLUMNS)
    at = row * (2 * WIDTH) + column
    angle = (row // heads) * (2 * WIDTH) + column
    first, second = _load(x + at, inside), _load(x + at + WIDTH, inside)
    cosine, sine = _load(cos + angle, inside), _load(sin + angle, inside) * sign
    tl.store(out + at, _rounded(first * cosine, x) - _rounded(second * sine, x), inside)
    tl.store(out + at + WIDTH, _rounded(second * cosine, x) + _rounded(first * sine, x), inside)


@triton.jit
def swiglu_kernel(gate, up, out, count, VALUES: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    inside = at < count
    x = _load(gate + at, inside)
    tl.store(out + at, _rounded(x * tl.sigmoid(x), gate) * _load(up + at, inside), inside)


@triton.jit
def swiglu_backward_kernel(gate, up, grad, gate_grad, up_grad, count, VALUES: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    inside = at < count
    x = _load(gate + at, inside)
    sigmoid = tl.sigmoid(x)
    scaled = _load(grad + at, inside) * sigmoid
    bend = 1 + x * (1 - sigmoid)  # silu'(x) / sigmoid(x)
    tl.store(gate_grad + at, scaled * _load(up + at, inside) * bend, inside)
    tl.store(up_grad + at, scaled * x, inside)


class TrainKernels:
    """A card's `TrainOps`."""

    def __init__(self, card: Accelerator) -> None:
        self._card = card

    def add(self, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return one + other

    def norm(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        out = torch.empty_like(x)
        self._by_rows(norm_kernel, x.numel() // len(weight), len(weight), x, weight, out, epsilon)
        return out

    def norm_backward(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, grad: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        self._by_rows(norm_backward_kernel, x.numel() // len(weight), len(weight), x, weight, grad, out, epsilon)
        return out

    def rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, inverse: bool) -> torch.Tensor:
        tokens, heads, size = x.shape
        out = torch.empty_like(x)
        self._by_rows(rotary_kernel, tokens * heads, size // 2, x, cos, sin, out, -1.0 if inverse else 1.0, heads)
        return out

    def swiglu(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(gate)
        self._by_values(swiglu_kernel, gate.numel(), gate, up, out)
        return out

    def swiglu_backward(self, gate: torch.Tensor, up: torch.Tensor, grad: torch.Tensor) -> Tensors:
        grads = torch.empty_like(gate), torch.empty_like(up)
        self._by_values(swiglu_backward_kernel, gate.numel(), gate, up, grad, *grads)
        return grads

    def _by_rows(self, kernel: Any, rows: int, width: int, *arguments: Any) -> None:
        columns = triton.next_power_of_2(width)
        each = max(1, _VALUES // columns)
        constants = {"WIDTH": width, "ROWS": each, "COLUMNS": columns, "num_warps": 8 if columns > _VALUES else 4}
        self._card.launch(kernel, [triton.cdiv(rows, each)], *arguments, rows, **constants)

    def _by_values(self, kernel: Any, count: int, *arguments: Any) -> None:
        self._card.launch(kernel, [triton.cdiv(count, _VALUES)], *arguments, count, VALUES=_VALUES)
