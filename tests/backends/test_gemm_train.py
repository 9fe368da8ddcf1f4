from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blocks import random_weights
from potluck.backends.cpu.matmul import ExactCpuMatmul
from potluck.backends.generic.quantise import dequantise, dtype_of
from potluck.formats import BF16, F32, NF4, Q4_0, Q4_K
from potluck.units import round_up


@pytest.mark.parametrize("format", [F32, BF16, Q4_0, Q4_K, NF4], ids=lambda format: format.name)
@settings(max_examples=40)
@given(
    tokens=st.integers(1, 70),
    rows=st.integers(1, 700),
    blocks=st.integers(1, 36),
    tile=st.integers(40, 700),
    transposed=st.booleans(),
)
def test_any_shape_equals_float64_torch(format, tokens, rows, blocks, tile, transposed):
    generator, columns = torch.Generator().manual_seed(rows), round_up(32 * blocks, format.block)
    values = torch.randn(rows, columns, generator=generator)
    data = (
        random_weights(format, rows, columns)[0] if format.quantised else values.to(dtype_of(format)).view(torch.uint8)
    )
    weights = dequantise(data.flatten(), format, torch.float32).view(rows, columns).double()
    x = torch.randn(tokens, rows if transposed else columns, generator=generator)
    matmul = ExactCpuMatmul(x, rows, columns, transposed)
    for first, part in zip(range(0, rows, tile), data.view(rows, -1).split(tile), strict=True):
        with mock.patch("potluck.backends.cpu.matmul._has_train_kernel", return_value=True):  # on any processor
            matmul.add(part.flatten(), format, first, len(part))
    expected = x.double() @ (weights if transposed else weights.T)
    torch.testing.assert_close(matmul.out.double(), expected, rtol=0, atol=3e-4)
