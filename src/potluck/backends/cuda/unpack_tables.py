"""What a kernel looks up to read a format."""

import numpy as np
import torch

from potluck.formats import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_NL, IQ4_XS, NF4, TABLES, Format


def make_table(format: Format) -> torch.Tensor:
    """NF4's values, or the levels of an IQ type in bytes. It is float32 for all, so that kernels have one signature."""
    if format not in (IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS):
        return torch.tensor(TABLES[NF4], dtype=torch.float32)
    from gguf import quants

    if format in (IQ4_NL, IQ4_XS):
        levels = np.add(quants.IQ4_NL.kvalues, 128)
    else:
        kind = getattr(quants, format.name.upper())
        kind.init_grid()
        levels = kind.grid.flatten() + 64
    return torch.from_numpy(levels.astype(np.uint8)).view(torch.float32)
