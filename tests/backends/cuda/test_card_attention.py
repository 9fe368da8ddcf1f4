"""Attention on a card, and the kernels between a layer's matmuls."""

import pytest
import torch
from torch.nn import functional

from cards import DTYPE, kernel_card
from potluck.backends.generic.attention import BlockAttention, Rule
from potluck.backends.paging import Heads, PagedBatch, Rotary, Span


def launches(card):
    dtypes = [torch.bfloat16 if card.has_bf16 else torch.float16]
    shapes = [Heads(32, 8, 128, 64)]
    if card.thorough:
        dtypes.append(torch.float32)
        shapes += [Heads(64, 8, 64, 64), Heads(32, 32, 96, 64), Heads(16, 8, 256, 64), Heads(28, 4, 128, 64)]

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=card.device)

    attention, layer = card.kernels.attention, card.kernels.layer
    for dtype in dtypes:
        for heads in shapes:
            plain, extra = Rule(0.1), Rule(0.1, 128, 30.0, empty(heads.count, dtype=dtype))
            for tokens, rule in [(1, plain), (100, extra), *([(1, extra), (100, plain)] if card.thorough else [])]:
                paging = PagedBatch(card, heads, 2).upload([Span(0, tokens)], [[[0, 0]] * 2])
                query = empty(tokens, heads.count * heads.size, dtype=dtype)
                attention.attend(query, paging, 1, rule, torch.empty_like(query))
            qkv, table = empty(100, (heads.count + 2 * heads.groups) * heads.size, dtype=dtype), empty(100, heads.size)
            for norm in (None, empty(heads.size, dtype=dtype)):
                attention.rotate_and_store(qkv, Rotary(table, table, norm, norm, 1e-6), paging, 1)
        x = empty(2, 4096, dtype=dtype)
        for change in (None, x):
            layer.add_and_norm(empty(2, 4096), change, x[0], 1e-6, x)
        layer.swiglu(empty(2, 8192, dtype=dtype), x)
        layer.mix(empty(16, 4096, dtype=dtype), empty(2, 8), empty(2, 4096), x)
    layer.route(empty(2, 128), True, empty(2, 8, dtype=torch.int32), empty(2, 8))
    attention.move_rows(torch.zeros(32, 3, 2, dtype=torch.int64), 4096)


@pytest.mark.parametrize("size", [16, 48])
def test_paged_attention_passes_its_trial_and_a_wrong_scale_does_not(size, monkeypatch):
    card, heads = kernel_card(trusting=False), Heads(2, 1, size, 8)
    kernels, attend = card.kernels.attention, card.kernels.attention.attend
    trial = kernels._trial(heads, DTYPE, Rule(1.0, None, 2.0, torch.tensor([0.5, -1.0], device=card.device)))
    for length in (1, 65):
        torch.testing.assert_close(trial.fast(length), trial.plain(length).flatten(1).to(DTYPE), atol=5e-3, rtol=0)
    monkeypatch.setattr(kernels, "attend", lambda q, paging, layer, rule, out: attend(q, paging, layer, Rule(1.0), out))
    with pytest.warns(UserWarning, match="paged attention .* failed its check"):
        assert not kernels.takes(heads, DTYPE, Rule(1.0))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("normed", [False, True])
def test_routing_is_the_top_of_a_softmax(normed):
    card = kernel_card()
    logits = torch.randn(3, 12, generator=torch.Generator().manual_seed(0)).to(card.device)
    expected = logits.softmax(1).topk(3)
    logits[2] = torch.nan  # after an overflow, the ids must still lie inside the table of addresses
    ids, weights = logits.new_full((3, 3), -1, dtype=torch.int32), logits.new_empty(3, 3)
    card.kernels.layer.route(logits, normed, ids, weights)
    assert ids[:2].tolist() == expected.indices[:2].tolist() and {*ids[2].tolist()} <= {*range(12)}
    torch.testing.assert_close(
        weights[:2], (functional.normalize(expected.values, 1) if normed else expected.values)[:2]
    )


@pytest.mark.parametrize("cached", [0, 30])
def test_torch_never_gets_keys_with_a_stride_of_zero(cached, monkeypatch):
    """With those and a mask, CUDA's kernel gives a wrong last token for 65 tokens."""
    stock, strides = functional.scaled_dot_product_attention, []

    def spy(query, keys, values, *rest, **named):
        strides.extend([*keys.stride(), *values.stride()])
        return stock(query, keys, values, *rest, **named)

    generator = torch.Generator().manual_seed(0)
    query, keys, values = (torch.randn(2, heads, 65, 16, generator=generator) for heads in (3, 1, 1))
    expected = stock(query, keys.repeat(1, 3, 1, 1), values.repeat(1, 3, 1, 1), is_causal=True)[:, :, cached:]
    monkeypatch.setattr("potluck.backends.generic.attention.functional", type("F", (), {stock.__name__: spy}))
    actual = BlockAttention().causal(query[:, :, cached:], keys, values, Rule(0.25))
    torch.testing.assert_close(actual, expected)
    assert strides and all(strides)
