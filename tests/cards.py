"""A card that runs potluck's Triton kernels: a real one if there is one, and else the CPU with Triton's interpreter."""

import pytest
import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda.backend import Cuda
from potluck.units import GIB

REAL = torch.cuda.is_available()
DTYPE = torch.float16  # the interpreter's bf16 products are wrong


class InterpretedCard(Accelerator):
    has_bf16 = False
    multiprocessors = 4

    def __init__(self, size_bytes=GIB):
        super().__init__(torch.device("cpu"))
        self.name, self.size_bytes = "interpreter", size_bytes

    def free_bytes(self):
        return self.size_bytes


def kernel_card(trusting=True):
    """A `trusting` card takes every fast path untried, so that a test sees that path's own results."""
    pytest.importorskip("triton")
    from potluck.backends.cuda.kernels import Kernels

    card = Cuda(0) if REAL else InterpretedCard()
    card.kernels = Kernels(card)
    if trusting:
        card.trusts = lambda path, make_trial: True
    return card
