"""The interface of a processor. This base class computes in plain torch, which runs on any device."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch

from potluck.backends.generic.matmul import Matmul

if TYPE_CHECKING:
    from potluck.backends.cuda.kernels import Kernels


class Backend:
    has_bf16 = True  # whether it multiplies bf16 at full speed
    kernels: "Kernels | None" = None  # Triton's, on a card that can run them

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = str(device)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def matmul(
        self,
        x: torch.Tensor,
        rows: int,
        columns: int,
        transposed: bool = False,
        onto: torch.Tensor | None = None,
        exact: bool = False,
    ) -> Matmul:
        """Start `x @ W.T`, or `x @ W`, for a matrix whose tiles will follow. An `exact` one never rounds x."""
        return Matmul(x, rows, columns, transposed, onto)

    def empty(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """An uninitialised result for training, with a row for each of x's."""
        return x.new_empty(len(x), width)

    def fork_rng(self, enabled: bool) -> AbstractContextManager[None]:
        """Restore this processor's random numbers, and the CPU's, on leaving."""
        return torch.random.fork_rng([], enabled)


def in_ram(device: torch.device) -> bool:
    """Whether files and the CPU's kernels can use the memory of this device."""
    return device.type == "cpu"
