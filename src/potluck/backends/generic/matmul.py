"""`x @ W.T` in plain torch, built up one tile of W's rows at a time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from potluck.backends.generic.quantise import dequantise, dtype_of
from potluck.formats import Format
from potluck.units import MIB

if TYPE_CHECKING:
    from potluck.backends.cuda.matmul import MatmulKernels


@dataclass(frozen=True)
class Part:
    """Some rows of a matrix, as they are stored."""

    data: torch.Tensor  # bytes
    format: Format
    rows: int
    first: int  # the number of its first row, which is the column where its results go

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.rows)

    def holds(self, dtype: torch.dtype) -> bool:
        return not self.format.quantised and dtype_of(self.format) == dtype

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        return dequantise(self.data, self.format, dtype).view(self.rows, -1)


class Matmul:
    """A matmul in torch alone, on any device and in x's dtype. With `transposed`, it is `x @ W`."""

    def __init__(
        self, x: torch.Tensor, rows: int, columns: int, transposed: bool = False, onto: torch.Tensor | None = None
    ) -> None:
        """A transposed matmul may be added `onto` a contiguous tensor."""
        self._x, self._columns, self._transposed = x.contiguous(), columns, transposed
        if onto is None:
            onto = self.empty(x, columns).zero_() if transposed else self.empty(x, rows)
        self.out = onto

    @staticmethod
    def empty(x: torch.Tensor, width: int) -> torch.Tensor:
        """An uninitialised result, with a row for each of x's."""
        return x.new_empty(len(x), width)

    def add(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        """Take in rows `first` to `first + rows` of W, given as bytes."""
        x = self._x
        as_stored = not format.quantised and dtype_of(format) == x.dtype
        step = rows if as_stored else max(1, (4 if x.is_cpu else 32) * MIB // (self._columns * x.itemsize))
        for top, part in zip(range(first, first + rows, step), data.view(rows, -1).split(step), strict=True):
            values = dequantise(part.flatten(), format, x.dtype).view(len(part), -1)
            span = slice(top, top + len(part))
            if self._transposed:
                self.out.addmm_(x[:, span], values)
            else:
                self.out[:, span] = x @ values.T


class KernelMatmul(Matmul):
    """A matmul by a card's kernels, for the tiles that they take."""

    def __init__(
        self,
        kernels: "MatmulKernels",
        x: torch.Tensor,
        rows: int,
        columns: int,
        transposed: bool,
        onto: torch.Tensor | None,
    ) -> None:
        super().__init__(x, rows, columns, transposed, onto)
        self._kernels = kernels

    def add(self, data: torch.Tensor, format: Format, first: int, rows: int) -> None:
        if not self._kernels.takes(format, self._columns, self._x.dtype):
            super().add(data, format, first, rows)
        elif self._transposed:
            self._kernels.multiply_transposed(self._x, Part(data, format, rows, first), self.out)
        else:
            self._kernels.multiply(self._x, [Part(data, format, rows, first)], self.out)
