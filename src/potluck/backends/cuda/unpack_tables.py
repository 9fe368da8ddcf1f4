"""What a kernel looks up to read a format."""

import torch

from potluck.formats import GRID_FORMATS, IQ4_LEVELS, IQ4_NL, IQ4_XS, NF4, NVFP4_PAIRS, TABLES, Format, grid_of


def make_table(format: Format) -> torch.Tensor:
    """NF4's values, or levels in bytes. It is float32 for all formats, so that kernels have one signature."""
    if format == NVFP4_PAIRS:
        return torch.tensor([int(2 * value) + 128 for value in TABLES[format]], dtype=torch.uint8).view(torch.float32)
    if format in (IQ4_NL, IQ4_XS):
        return torch.tensor([level + 128 for level in IQ4_LEVELS], dtype=torch.uint8).view(torch.float32)
    if format in GRID_FORMATS:
        return (torch.tensor(grid_of(format), dtype=torch.uint8).flatten() + 64).view(torch.float32)
    return torch.tensor(TABLES[NF4], dtype=torch.float32)
