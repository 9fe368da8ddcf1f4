"""The CPU as a backend."""

import torch

from potluck.backends.backend import Backend
from potluck.backends.cpu.matmul import CpuMatmul, ExactCpuMatmul
from potluck.backends.generic.matmul import Matmul


class Cpu(Backend):
    has_bf16 = False

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def matmul(
        self,
        x: torch.Tensor,
        rows: int,
        columns: int,
        transposed: bool = False,
        onto: torch.Tensor | None = None,
        exact: bool = False,
    ) -> Matmul:
        return (ExactCpuMatmul if exact else CpuMatmul)(x, rows, columns, transposed, onto)

    def empty(self, x: torch.Tensor, width: int) -> torch.Tensor:
        return ExactCpuMatmul.empty(x, width)


HOST = Cpu()
