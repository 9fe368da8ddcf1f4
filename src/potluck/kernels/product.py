"""`x @ W.T`, built up one tile of W's rows at a time, by whichever kernel suits the number of tokens."""

import platform
import time
from functools import cache

import torch

from potluck.cache import remember
from potluck.formats import BF16, Format
from potluck.kernels.dot import COLUMN_STEP, dot_kernel, transposed_dot_kernel
from potluck.kernels.panels import pack, panel_kernel
from potluck.units import MIB, round_up

_DOT_TOKENS = 12  # above this a panel of 16 tokens wastes little
_PANEL_TOKENS = 64  # above this a library's GEMM has enough work to pay for widening a tile, and may be faster
_WIDENED_BYTES = 4 * MIB


def dtype_of(format: Format) -> torch.dtype:
    return getattr(torch, format.name)


class Product:
    """A product in torch alone, on any device and in x's dtype. With `transposed`, it is `x @ W`."""

    def __init__(self, x: torch.Tensor, rows: int, columns: int, transposed: bool = False) -> None:
        self._x, self._columns, self._transposed = x.contiguous(), columns, transposed
        self.out = x.new_zeros(len(x), columns) if transposed else x.new_empty(len(x), rows)

    def add(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        """Take in rows `first` to `first + rows` of W, given as bytes."""
        self._add_values(data.view(dtype_of(format)).view(rows, self._columns).to(self._x.dtype), first)

    def _add_values(self, values: torch.Tensor, first: int) -> None:
        span = slice(first, first + len(values))
        if self._transposed:
            self.out.addmm_(self._x[:, span], values)
        else:
            self.out[:, span] = self._x @ values.T


class CpuProduct(Product):
    """A product of float32 activations on the CPU, which never holds more than a few MiB of widened weights."""

    _packed: torch.Tensor | None = None

    def add(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        x, columns, tokens = self._x, self._columns, len(self._x)
        tile = (data.data_ptr(), rows, columns, format.size_bytes(columns))
        if columns % COLUMN_STEP or (self._transposed and tokens > _DOT_TOKENS):
            self._add_by_gemm(data, format, first, rows)
        elif self._transposed:
            strip = round_up(-(-columns // torch.get_num_threads()), COLUMN_STEP)
            inputs = (x.data_ptr() + first * 4, x.shape[1] * 4, tokens)
            transposed_dot_kernel(format.name).run(*tile, *inputs, self.out.data_ptr(), strip)
        elif tokens <= _DOT_TOKENS:
            dot_kernel(format.name).run(*tile, x.data_ptr(), tokens, *self._target(first))
        elif tokens <= _PANEL_TOKENS or not gemm_is_faster():
            self._add_by_panels(data, format, first, rows)
        else:
            self._add_by_gemm(data, format, first, rows)

    def _target(self, first: int) -> tuple[int, int]:
        return self.out.data_ptr() + first * 4, self.out.shape[1] * 4

    def _add_by_panels(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        if self._packed is None:
            self._packed = pack(self._x)
        tile = (data.data_ptr(), rows, self._columns, format.size_bytes(self._columns))
        panel_kernel(format.name).run(*tile, self._packed.data_ptr(), len(self._x), *self._target(first))

    def _add_by_gemm(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        stored = data.view(dtype_of(format)).view(rows, self._columns)
        step = min(rows, max(1, _WIDENED_BYTES // (self._columns * 4)))
        widened = torch.empty(step, self._columns)
        for top in range(0, rows, step):
            part = stored[top : top + step]
            self._add_values(widened[: len(part)].copy_(part), first + top)


def compile_kernels(format: Format, transposed: bool) -> None:
    """Compile now what products will need, so that the compiler's memory is not taken on top of the weights'."""
    dot_kernel(format.name)
    panel_kernel(format.name)
    if transposed:
        transposed_dot_kernel(format.name)
    gemm_is_faster()


@cache
def gemm_is_faster() -> bool:
    """Whether torch's GEMM beats the panel kernel on long prompts, as it can with AVX-512 or a matrix unit."""
    machine = (platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__)
    return remember("rates", repr(("gemm is faster", machine, torch.get_num_threads())), _race)


def _race() -> bool:
    size = 1024
    x, data = torch.ones(256, size), torch.ones(size * size, dtype=torch.bfloat16).view(torch.uint8)
    best = {CpuProduct._add_by_gemm: float("inf"), CpuProduct._add_by_panels: float("inf")}
    for _ in range(7):
        for method in best:
            start = time.perf_counter()
            method(CpuProduct(x, size, size), data, BF16, 0, size)
            best[method] = min(best[method], time.perf_counter() - start)
    return best[CpuProduct._add_by_gemm] * 1.1 < best[CpuProduct._add_by_panels]
