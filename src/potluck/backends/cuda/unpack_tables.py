"""What a kernel looks up to read a format."""

import torch

from potluck.formats import (
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
    IQ4_LEVELS,
    IQ4_NL,
    IQ4_XS,
    NF4,
    NVFP4_PAIRS,
    TABLES,
    Format,
)


def make_table(format: Format) -> torch.Tensor:
    """NF4's values, or levels in bytes. It is float32 for all formats, so that kernels have one signature."""
    if format == NVFP4_PAIRS:
        return torch.tensor([int(2 * value) + 128 for value in TABLES[format]], dtype=torch.uint8).view(torch.float32)
    if format in (IQ4_NL, IQ4_XS):
        return torch.tensor([level + 128 for level in IQ4_LEVELS], dtype=torch.uint8).view(torch.float32)
    if format not in (IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS):
        return torch.tensor(TABLES[NF4], dtype=torch.float32)
    from gguf import quants

    kind = getattr(quants, format.name.upper())
    kind.init_grid()
    return torch.from_numpy(kind.grid.flatten() + 64).byte().view(torch.float32)
