"""Training on a card with Triton's kernels, against stock transformers and peft."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

import cards
from learning import assert_same, examples, gradients, learn, open_learner, stock_gradients
from potluck.formats import Q4_0
from potluck.planner.train_memory import Chunking
from potluck.units import GIB, MIB

pytest.importorskip("triton")
WHOLE = Chunking(MIB, 1024, 1024)


def launches(card):
    ops = card.kernels.train
    for dtype in (torch.bfloat16 if card.has_bf16 else torch.float16, torch.float32):
        hidden, heads, inner, table = (
            torch.empty(512, *shape, dtype=dtype, device=card.device) for shape in ([4096], [32, 128], [14336], [128])
        )
        for x, weight in ((hidden, hidden[0]), (heads, table[0]), (hidden, hidden[0].float())):
            ops.norm(x, weight, 1e-5)
            ops.norm_backward(x, weight, 1e-5, x)
        ops.rotate(heads, table, table, inverse=True)
        ops.swiglu(inner, inner)
        ops.swiglu_backward(inner, inner, inner)


def without_matmuls(card):
    """The interpreter takes longest over those."""
    card.kernels.matmul.takes = lambda *_: False
    return card


@pytest.mark.parametrize("tokens", [1, 65])
def test_each_operation_equals_the_stock_one_both_ways(tokens):
    """No size is a power of two, so every kernel has a ragged edge."""
    card = cards.kernel_card()
    ops = card.kernels.train
    torch.manual_seed(0)
    x, up, grad = torch.randn(3, tokens, 3, 40, device=card.device).to(cards.DTYPE)
    norm = LlamaRMSNorm(40, 0.1).to(x)
    norm.weight.data.normal_()
    angles = torch.randn(tokens, 20).repeat(1, 2)
    cos, sin = angles.cos().to(x), angles.sin().to(x)

    def check(stock, inputs, out, grads):
        leaves = [one.clone().requires_grad_() for one in inputs]
        expected = stock(*leaves)
        assert (out != expected).float().mean() < (0.3 if cards.REAL else 0.02)  # they round at the same places
        torch.testing.assert_close(out, expected, atol=4e-3, rtol=4e-3)
        torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, grad), atol=8e-3, rtol=8e-3)

    weight = norm.weight.data
    check(norm, [x], ops.norm(x, weight, 0.1), [ops.norm_backward(x, weight, 0.1, grad)])
    rotated, turned_back = ops.rotate(x, cos, sin, inverse=False), ops.rotate(grad, cos, sin, inverse=True)
    check(lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0], [x], rotated, [turned_back])
    check(lambda x, up: torch.nn.functional.silu(x) * up, [x, up], ops.swiglu(x, up), ops.swiglu_backward(x, up, grad))


@pytest.mark.parametrize(
    ("family", "full", "quant", "dtype", "ram_bytes"),
    [
        ("qwen3", True, None, torch.float32, 0),
        ("llama", True, None, cards.DTYPE, GIB),
        ("qwen2", False, None, torch.float32, GIB),
        ("llama3", False, Q4_0, cards.DTYPE, GIB),
    ],
)
def test_losses_and_gradients_equal_stock(tiny, monkeypatch, family, full, quant, dtype, ram_bytes):
    """With memory the layers are taped, and with none they are computed again. qwen2 adds biases in place."""
    monkeypatch.setattr("potluck.memory.step_store.in_ram", lambda device: False)  # so the tape shares, as on a card
    batch = examples([6, 5])
    loss, expected = stock_gradients(tiny(family), full, batch, quant)
    tolerance = 1e-3 if dtype == torch.float32 else 0.03
    card = cards.kernel_card() if quant else without_matmuls(cards.kernel_card())
    with open_learner(tiny(family), full, ram_bytes, WHOLE, (3,), card, dtype, quant=quant) as pipeline:
        stage, launched, launch = pipeline._shard.stages[-1], set(), card.launch
        card.launch = lambda kernel, *rest, **named: (launched.add(kernel.fn.__name__), launch(kernel, *rest, **named))
        assert learn(pipeline, batch) == pytest.approx(loss, rel=tolerance / 20)
        assert launched >= {"norm_backward_kernel", "rotary_kernel", "swiglu_backward_kernel"}
        assert ("multiply_transposed" in launched) == bool(quant)
        assert stage.allotment.taped_share == (1 if ram_bytes else 0)
        squared_norm = sum(float(one.square().sum()) for one in expected.values())
        assert pipeline.squared_norm() == pytest.approx(squared_norm, rel=tolerance)
        assert_same(gradients(pipeline), expected, tolerance)


def test_an_adapters_dropout_does_not_reach_the_tape(tiny, monkeypatch):
    monkeypatch.setattr("potluck.memory.step_store.in_ram", lambda device: False)
    results = []
    for ram_bytes in (GIB, 0):
        settings = {"cuts": (3,), "card": without_matmuls(cards.kernel_card()), "dropout": 0.2}
        with open_learner(tiny("llama"), False, ram_bytes, WHOLE, **settings) as pipeline:
            learn(pipeline, examples([9]), "step 1")
            results.append(gradients(pipeline))
    assert_same(*results)


@pytest.mark.parametrize("faulty", [False, True])
def test_the_layer_is_used_only_if_it_passes_its_check(tiny, tmp_path, monkeypatch, recwarn, faulty):
    """The fault is in a backward operation, for the last of 65 tokens."""
    monkeypatch.setenv("POTLUCK_CACHE", str(tmp_path))
    monkeypatch.setattr("potluck.backends.verdicts._seconds", lambda *_: 1.0)  # the interpreter would lose
    card = without_matmuls(cards.kernel_card(trusting=False))
    right = card.kernels.train.norm_backward

    def wrong(*arguments):
        grad = right(*arguments)
        grad[64:] = 0
        return grad

    card.kernels.train.norm_backward = wrong if faulty else right
    with open_learner(tiny("llama"), False, GIB, WHOLE, card=card, dtype=cards.DTYPE) as pipeline:
        assert bool(pipeline._shard.stages[0].fused) != faulty
        assert any("with 65 tokens" in str(warning.message) for warning in recwarn) == faulty
        assert pipeline.squared_norm() == 0
