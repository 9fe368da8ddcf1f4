"""`x @ W.T`, built up one tile of W's rows at a time, by whichever kernel suits the number of tokens."""

import platform
import time
from functools import cache

import torch

from potluck.backends.cpu import gemm_train, scratch
from potluck.backends.cpu.gemm import gemm_kernel, pack
from potluck.backends.cpu.gemv import gemv_kernel, transposed_gemv_kernel
from potluck.backends.cpu.integer import PANEL, rounds_activations
from potluck.backends.cpu.rounding import AS_LONG_BLOCKS, AS_PANELS, AS_SPANS, rounded_bytes, rounding_kernel
from potluck.backends.cpu.vectors import BLOCK, has_feature
from potluck.backends.generic.matmul import Matmul
from potluck.cache import remember
from potluck.formats import BF16, FUSED_FORMATS, Format
from potluck.units import round_up

_GEMV_TOKENS = 12  # above this a panel of 16 tokens wastes little
_ROUNDED_GEMV_TOKENS = 9
PANEL_TOKENS = 64  # above this a library's GEMM has enough work to pay for widening a tile, and may be faster


class Operand:
    """Contiguous float32 activations, whose width is a multiple of BLOCK, and the forms in which kernels take them."""

    def __init__(self, x: torch.Tensor) -> None:
        self._x = x
        self._tokens, self._columns = x.shape
        self._forms: dict[int | None, torch.Tensor] = {}

    def multiply(self, weights: int, format: Format, rows: int, out: int, out_stride: int) -> None:
        """Write x @ W.T at the address `out`, for the rows at the address `weights`."""
        rounded = rounds_activations(format)
        as_panels = self._tokens > (_ROUNDED_GEMV_TOKENS if rounded else _GEMV_TOKENS)
        rows_layout = AS_SPANS if format.block == BLOCK else AS_LONG_BLOCKS
        layout = (AS_PANELS if as_panels else rows_layout) if rounded else None
        if layout not in self._forms:
            self._forms[layout] = self._round(layout) if layout is not None else pack(self._x) if as_panels else self._x
        tile = (weights, rows, self._columns, format.size_bytes(self._columns))
        kernel = gemm_kernel(format.name) if as_panels else gemv_kernel(format.name)
        kernel.run(*tile, self._forms[layout].data_ptr(), self._tokens, out, out_stride)

    def _round(self, layout: int) -> torch.Tensor:
        blocks = self._columns // BLOCK
        rounded = torch.zeros(rounded_bytes(layout, self._tokens, blocks), dtype=torch.uint8)
        run = rounding_kernel().run if self._tokens > PANEL else rounding_kernel().run_alone
        run(self._x.data_ptr(), self._tokens, blocks, rounded.data_ptr(), layout)
        return rounded


class CpuMatmul(Matmul):
    """A product of float32 activations on the CPU, which never holds more than a few MiB of widened weights."""

    _operand: Operand | None = None

    def add(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        x, columns, tokens = self._x, self._columns, len(self._x)
        if columns % BLOCK or format not in FUSED_FORMATS or (self._transposed and tokens > _GEMV_TOKENS):
            self._add_by_gemm(data, format, first, rows)
        elif self._transposed:
            tile = (data.data_ptr(), rows, columns, format.size_bytes(columns))
            strip = round_up(-(-columns // torch.get_num_threads()), BLOCK)
            inputs = (x.data_ptr() + first * 4, x.shape[1] * 4, tokens)
            transposed_gemv_kernel(format.name).run(*tile, *inputs, self.out.data_ptr(), strip)
        elif tokens > PANEL_TOKENS and not format.quantised and gemm_is_faster():
            self._add_by_gemm(data, format, first, rows)
        else:
            self._add_by_kernel(data, format, first, rows)

    def _add_by_kernel(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        self._operand = self._operand or Operand(self._x)
        self._operand.multiply(data.data_ptr(), format, rows, self.out.data_ptr() + first * 4, self.out.shape[1] * 4)

    _add_by_gemm = Matmul.add


class ExactCpuMatmul(Matmul):
    """For training: it never rounds activations, and goes both ways at one speed."""

    _packed: torch.Tensor | None = None

    @staticmethod
    def empty(x: torch.Tensor, width: int) -> torch.Tensor:
        return scratch.empty(len(x), width)

    def add(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        by_library = self._columns % BLOCK or not _takes_strips(format)
        (self._add_by_gemm if by_library else self._add_by_kernel)(data, format, first, rows)

    def _add_by_kernel(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        span = slice(first, first + rows)
        if self._transposed:
            gemm_train.multiply(gemm_train.pack(self._x[:, span]), data, format, rows, self._columns, True, self.out)
        else:
            self._packed = gemm_train.pack(self._x) if self._packed is None else self._packed
            gemm_train.multiply(self._packed, data, format, rows, self._columns, False, self.out[:, span])

    _add_by_gemm = Matmul.add


def compile_exact_kernels(format: Format) -> None:
    if _takes_strips(format):
        gemm_train.gemm_train_kernel(format.name)


def _takes_strips(format: Format) -> bool:
    return format in FUSED_FORMATS and (format.quantised or strips_are_fast())


def strips_are_fast() -> bool:
    """On x86 they match the library's GEMM, and save its widening. Other processors may have a matrix unit."""
    return has_feature("avx2")


def compile_kernels(format: Format, transposed: bool) -> None:
    """Compile now what products will need, so that the compiler's memory is not taken on top of the weights'."""
    if format not in FUSED_FORMATS:
        return
    gemv_kernel(format.name)
    gemm_kernel(format.name)
    if transposed:
        transposed_gemv_kernel(format.name)
    if rounds_activations(format):
        rounding_kernel()
    gemm_is_faster()


@cache
def gemm_is_faster() -> bool:
    """Whether torch's GEMM beats the panel kernel on long prompts, as it can with AVX-512 or a matrix unit."""
    machine = (platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__)
    return remember("rates", repr(("gemm is faster", machine, torch.get_num_threads())), _race)


def _race() -> bool:
    size = 1024
    x, data = torch.ones(256, size), torch.ones(size * size, dtype=torch.bfloat16).view(torch.uint8)
    best = {CpuMatmul._add_by_gemm: float("inf"), CpuMatmul._add_by_kernel: float("inf")}
    for _ in range(7):
        for method in best:
            start = time.perf_counter()
            method(CpuMatmul(x, size, size), data, BF16, 0, size)
            best[method] = min(best[method], time.perf_counter() - start)
    return best[CpuMatmul._add_by_gemm] * 1.1 < best[CpuMatmul._add_by_kernel]
