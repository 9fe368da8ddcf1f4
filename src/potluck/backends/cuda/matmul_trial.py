"""Every matmul kernel for one format, beside plain torch, on random weights."""

from typing import TYPE_CHECKING

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.generic.matmul import Matmul, Part
from potluck.backends.generic.quantise import dtype_of
from potluck.backends.verdicts import AWKWARD_LENGTHS, Trial
from potluck.formats import FP8, MXFP4, MXFP4_PAIRS, NF4, Q4_K, Q5_K, Q6_K, Format

if TYPE_CHECKING:
    from potluck.backends.cuda.matmul import MatmulKernels

_ROWS = 80  # in each of two tiles, which also stand for two experts
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FACTORS = {Q4_K: slice(0, 4), Q5_K: slice(0, 4), Q6_K: slice(208, 210), NF4: slice(0, 4), FP8: slice(0, 4)}


def make_trial(kernels: "MatmulKernels", card: Accelerator, format: Format, columns: int, dtype: torch.dtype) -> Trial:
    random = torch.Generator().manual_seed(0)
    tiles = [card.upload(_random_tile(format, columns, random)) for _ in range(2)]
    parts = [Part(tile, format, _ROWS, index * _ROWS) for index, tile in enumerate(tiles)]
    lengths = (*AWKWARD_LENGTHS[:2], 9, *AWKWARD_LENGTHS[2:])
    inputs = card.upload(torch.randn(max(lengths), columns, generator=random).to(dtype))
    gradients = card.upload(torch.randn(max(lengths), 2 * _ROWS, generator=random).to(dtype))
    addresses = card.upload(torch.tensor([[tile.data_ptr()] for tile in tiles]))
    ids = card.upload(torch.tensor([[0, 1]]).repeat(max(lengths), 1))

    def fast(tokens: int) -> torch.Tensor:
        x = inputs[:tokens]
        dense, routed, back = x.new_zeros(tokens, 2 * _ROWS), x.new_zeros(2 * tokens, _ROWS), torch.zeros_like(x)
        kernels.multiply(x, parts, dense)
        kernels.multiply_experts(x, kernels.group(ids[:tokens], 2), addresses, format, _ROWS, routed, True)
        for part in parts:
            kernels.multiply_transposed(gradients[:tokens], part, back)
        return torch.cat([dense, routed.view(tokens, -1), back], dim=1)

    def plain(tokens: int) -> torch.Tensor:
        results = []
        for x, transposed in ((inputs, False), (inputs, False), (gradients, True)):
            matmul = Matmul(x[:tokens], 2 * _ROWS, columns, transposed)
            for part in parts:
                matmul.add(part.data, format, part.first, part.rows)
            results.append(matmul.out)
        return torch.cat(results, dim=1)

    # Only these kernels put several tiles in one launch, so for floats a race with one torch.mm would decide nothing.
    return Trial(fast, plain, _TOLERANCES[dtype], 1 if format.quantised else None, lengths)


def _random_tile(format: Format, columns: int, random: torch.Generator) -> torch.Tensor:
    """Random bytes, but for the factors, which must keep sums within float16's range."""
    if not format.quantised:
        return torch.randn(_ROWS * columns, generator=random).to(dtype_of(format)).view(torch.uint8)
    count = _ROWS * columns // format.block
    blocks = torch.randint(256, (count, format.block_bytes), generator=random, dtype=torch.uint8)
    if format in (MXFP4, MXFP4_PAIRS):
        blocks[:, 0] = 124 + blocks[:, 0] % 3
    else:
        factors = blocks[:, _FACTORS.get(format, slice(0, 2))]
        kind = torch.float32 if format in (NF4, FP8) else torch.float16
        values = torch.rand(count, factors.shape[1] // kind.itemsize, generator=random).add(1).div(1024)
        factors.copy_(values.to(kind).view(torch.uint8))
    return blocks.flatten()
