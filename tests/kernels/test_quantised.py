"""Block formats against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from potluck.formats import Q4_0, Q8_0
from potluck.kernels.integer import rounds_activations
from potluck.kernels.product import CpuProduct, Product
from potluck.kernels.quantise import quantise

FORMATS = pytest.mark.parametrize("format", [Q8_0, Q4_0], ids=lambda format: format.name)


def kind_of(format):
    return gguf.GGMLQuantizationType[format.name.upper()]


@FORMATS
def test_the_bytes_are_those_of_gguf(format):
    values = torch.randn(500, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    values[0] = 0
    assert np.array_equal(quantise(values, format).numpy(), gguf.quantize(values.numpy(), kind_of(format)).flatten())


def rounded(x):
    blocks = x.view(-1, 32)
    largest = blocks.abs().amax(1, keepdim=True)
    return ((blocks * (torch.tensor(127.0) / largest)).round() * largest / 127).view(x.shape)


@pytest.mark.parametrize("transposed", [False, True])
@FORMATS
@pytest.mark.parametrize("kind", [CpuProduct, Product])
@given(
    tokens=st.integers(1, 20) | st.integers(21, 150),
    rows=st.integers(1, 150),
    columns=st.sampled_from([32, 96, 256, 576]),
)
def test_products_equal_float32_torch(kind, format, transposed, tokens, rows, columns):
    generator = torch.Generator().manual_seed(tokens + rows)
    data = gguf.quantize(torch.randn(rows, columns, generator=generator).numpy(), kind_of(format))
    weights = torch.from_numpy(gguf.dequantize(data, kind_of(format)))
    x = torch.randn(tokens, rows if transposed else columns, generator=generator)
    product = kind(x, rows, columns, transposed)
    for first in range(0, rows, 70):
        product.add(torch.from_numpy(data[first : first + 70]).flatten(), format, first, min(70, rows - first))
    x = rounded(x) if kind is CpuProduct and not transposed and rounds_activations(format) else x
    torch.testing.assert_close(product.out, x @ (weights if transposed else weights.T), atol=5e-4, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(tokens, sign):
    blocks = torch.tensor([[0, 0x3C, *[level] * 16] for level in (0x00, 0xFF)], dtype=torch.uint8)  # a scale of 1
    product = CpuProduct(torch.full((tokens, 32), float(sign)), 2, 32)
    product.add(blocks.flatten(), Q4_0, 0, 2)
    torch.testing.assert_close(product.out, sign * 32 * torch.tensor([[-8.0, 7.0]] * tokens))
