"""The smallest kernel. If it runs, Triton's compiler, the C compiler and the driver work together."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from potluck.backends.accelerator import Accelerator


@triton.jit
def _mark(flag):
    tl.store(flag, 1)


def probe(card: Accelerator) -> torch.Tensor:
    """A tensor that holds 1 if all is well."""
    flag = torch.zeros(1, dtype=torch.int32, device=card.device)
    card.launch(_mark, (1,), flag)
    return flag
