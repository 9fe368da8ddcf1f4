"""`x @ W.T` in plain torch, built up one tile of W's rows at a time."""

import torch

from potluck.backends.generic.quantise import dequantise, dtype_of
from potluck.formats import Format
from potluck.units import MIB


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
