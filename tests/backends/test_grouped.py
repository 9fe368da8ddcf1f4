"""Grouped matmuls, against the weights as the gguf package expands them."""

import itertools

import pytest
import torch

from blocks import random_weights
from potluck.backends.cpu.backend import HOST
from potluck.backends.generic.grouped import Grouping
from potluck.backends.generic.matmul import Part
from potluck.formats import Q4_K, Q8_0

GROUPS, SIZE, USED, COLUMNS = 5, 24, range(5, 22), 256


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", [Q8_0, Q4_K], ids=lambda format: format.name)
def test_tiles_may_end_inside_a_group(format, transposed, tokens):
    data, values = random_weights(format, GROUPS * SIZE, COLUMNS)
    used = values.view(GROUPS, SIZE, COLUMNS)[:, USED.start : USED.stop].float()
    used = used if transposed else used.mT
    x = torch.randn(GROUPS, tokens, used.shape[1], generator=torch.Generator().manual_seed(0))
    out, lines = torch.zeros(GROUPS, tokens, used.shape[2]), data.view(GROUPS * SIZE, -1)
    for first, stop in itertools.pairwise((0, 3, 31, 33, 95, GROUPS * SIZE)):
        part = Part(lines[first:stop].flatten(), format, stop - first, first)
        HOST.add_groups(x, part, Grouping(SIZE, USED, COLUMNS, transposed), out, exact=False)
    expected = x @ used
    assert (out - expected).norm() < (1e-5 if transposed else 1e-2) * expected.norm()  # or x is rounded to 8 bits
