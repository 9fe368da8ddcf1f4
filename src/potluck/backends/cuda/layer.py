"""Triton kernels for what a layer does between its matmuls. They compute in float32."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from potluck.backends.accelerator import Accelerator

_COLUMNS = 1024


@triton.jit
def _add_and_norm(hidden, change, weight, epsilon, out, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(hidden + places, inside, other=0)
    if change is not None:
        x += tl.load(change + places, inside, other=0).to(tl.float32)
        tl.store(hidden + places, x, inside)
    factor = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out + places, x * factor * tl.load(weight + columns, inside, other=0).to(tl.float32), inside)


@triton.jit
def _swiglu(gate_up, out, inner, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < inner
    gate = tl.load(gate_up + 2 * row * inner + columns, inside, other=0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * inner + columns, inside, other=0).to(tl.float32)
    tl.store(out + row * inner + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _route(logits, ids, weights, EXPERTS: tl.constexpr, PADDED: tl.constexpr, K: tl.constexpr, NORMED: tl.constexpr):
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    is_expert = experts < EXPERTS
    scores = tl.load(logits + token * EXPERTS + experts, is_expert, other=float("-inf"))
    shares = tl.exp(scores - tl.max(scores))
    ranks = tl.full((PADDED,), K, tl.int32)
    left = tl.where(is_expert, tl.where(shares >= 0, shares, 0.0), -1.0)  # with no NaN, so that the ids are valid
    for rank in tl.static_range(K):
        is_best = experts == tl.argmax(left, 0)
        ranks = tl.where(is_best, rank, ranks)
        left = tl.where(is_best, -1.0, left)
    is_chosen = ranks < K
    if NORMED:
        shares = tl.where(is_chosen, shares, 0.0)
    tl.store(ids + token * K + ranks, experts, is_chosen)
    tl.store(weights + token * K + ranks, shares / tl.sum(shares), is_chosen)


@triton.jit
def _mix(outputs, weights, extra, out, width, K: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    total = tl.zeros((COLUMNS,), tl.float32)
    if extra is not None:
        total += tl.load(extra + token * width + columns, inside, other=0).to(tl.float32)
    for rank in tl.static_range(K):
        pair = token * K + rank
        total += tl.load(weights + pair) * tl.load(outputs + pair * width + columns, inside, other=0).to(tl.float32)
    tl.store(out + token * width + columns, total, inside)


class LayerKernels:
    """All tensors are contiguous, with a row for each token. The fused layer's own check covers these kernels."""

    def __init__(self, card: Accelerator) -> None:
        self._card = card

    def add_and_norm(
        self, hidden: torch.Tensor, change: torch.Tensor | None, weight: torch.Tensor, epsilon: float, out: torch.Tensor
    ) -> None:
        """Add `change` to the float32 `hidden`, and write its RMS norm."""
        tokens, width = hidden.shape
        padded = triton.next_power_of_2(width)
        arguments = (hidden, change, weight, epsilon, out)
        warps = max(1, min(8, padded // 256))  # two that shared a column would race to add to it
        self._card.launch(_add_and_norm, (tokens,), *arguments, WIDTH=width, PADDED=padded, num_warps=warps)

    def swiglu(self, gate_up: torch.Tensor, out: torch.Tensor) -> None:
        rows, inner = out.shape
        self._card.launch(_swiglu, (rows, triton.cdiv(inner, _COLUMNS)), gate_up, out, inner, COLUMNS=_COLUMNS)

    def route(self, logits: torch.Tensor, normed: bool, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """Each token's best experts, and their shares of the softmax: of all, or if `normed`, of those chosen."""
        tokens, experts = logits.shape
        sizes = {"EXPERTS": experts, "PADDED": triton.next_power_of_2(experts), "K": ids.shape[1]}
        self._card.launch(_route, (tokens,), logits, ids, weights, NORMED=normed, num_warps=1, **sizes)

    def mix(self, outputs: torch.Tensor, weights: torch.Tensor, extra: torch.Tensor | None, out: torch.Tensor) -> None:
        """The weighted sum of each token's experts' `outputs`, with `extra` added."""
        tokens, width = out.shape
        grid = (tokens, triton.cdiv(width, _COLUMNS))
        self._card.launch(_mix, grid, outputs, weights, extra, out, width, K=weights.shape[1], COLUMNS=_COLUMNS)
