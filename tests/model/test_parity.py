"""Every family, in every arrangement, against stock transformers in float32."""

import itertools

import pytest
import torch

from families import FAMILIES, LONGROPE_SWITCH, WINDOW, random_tokens, stock_greedy, stock_logits
from pipelines import LazyCard, greedy, open_pipeline
from potluck.backends.cuda.backend import Cuda
from potluck.backends.metal import Metal
from potluck.model.cpu import shapes
from potluck.model.forward_batch import ForwardBatch
from potluck.model.selfcheck import TESTED_FAMILIES
from potluck.units import KIB, MIB
from sweeps import sampled

LONG, SHORT = random_tokens(41, seed=1), random_tokens(11, seed=2)
assert WINDOW < len(SHORT) < LONGROPE_SWITCH < len(LONG)

# With no memory at all, every tile streams, every KV block spills, and a pass takes 16 tokens.
ARRANGEMENTS = {
    "resident": lambda: {"tile_bytes": MIB},
    "partly paged": lambda: {"ram_bytes": 300 * KIB},
    "paged, three stages": lambda: {"ram_bytes": 0, "cuts": (1, 3)},
    "CPU and two cards": lambda: {"cuts": (1, 3), "cards": (None, LazyCard(), LazyCard()), "vram_bytes": 90 * KIB},
    "cuda": lambda: {"cards": (Cuda(0),), "tile_bytes": MIB},
    "CPU and cuda, paged": lambda: {"cuts": (1,), "cards": (None, Cuda(0)), "vram_bytes": 90 * KIB, "ram_bytes": 0},
    "mps": lambda: {"cards": (Metal(),), "tile_bytes": MIB},
    "mps, paged": lambda: {"cards": (Metal(),), "ram_bytes": 0},
}


def skip_without_device(arrangement):
    absent = "cuda" in arrangement and not torch.cuda.is_available()
    absent |= "mps" in arrangement and not torch.backends.mps.is_available()
    if absent:
        pytest.skip("no such device here")


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=3e-4, rtol=0)


def is_quick(family, arrangement):
    return arrangement == "resident" or family in ("llama", "qwen3_moe", "gemma3", "longrope", "gpt_oss", "qwen3_5")


@pytest.mark.parametrize(("family", "arrangement"), sampled(itertools.product(FAMILIES, ARRANGEMENTS), is_quick))
def test_logits_and_greedy_tokens_equal_stock(tiny, stock, family, arrangement):
    skip_without_device(arrangement)
    long, short = stock_logits(stock(family), LONG), stock_logits(stock(family), SHORT)
    with open_pipeline(tiny(family), **ARRANGEMENTS[arrangement]()) as pipeline:
        assert_close(pipeline.forward(LONG, ForwardBatch.text(10, 0, len(LONG)), range(len(LONG))), long)

        whole = ForwardBatch.text(11, 0, len(LONG))
        spans = [slice(*edges) for edges in itertools.pairwise((0, 2, 3, 20, 21, len(LONG)))]
        chunks = [pipeline.forward(LONG[span], whole[span], range(len(LONG[span]))) for span in spans]
        assert_close(torch.cat(chunks), long)

        one, other = ForwardBatch.text(12, 0, len(LONG)), ForwardBatch.text(13, 0, len(SHORT))
        prompts = pipeline.forward(SHORT[:-1] + LONG[:-1], other[:-1] + one[:-1], range(len(SHORT + LONG) - 2))
        assert_close(prompts, torch.cat([short[:-1], long[:-1]]))
        assert_close(
            pipeline.forward([LONG[-1], SHORT[-1]], one[-1:] + other[-1:], [0, 1]), torch.stack([long[-1], short[-1]])
        )

        # These cross longrope's switch.
        tokens = list(itertools.islice(greedy(pipeline, SHORT), 10))
        assert tokens == stock_greedy(stock(family), SHORT, 10)

        fusable = FAMILIES[family][0] in shapes.FAMILIES
        assert all(bool(stage.fused) == (fusable and not stage.accelerator) for stage in pipeline.stages)
        if arrangement.startswith("paged"):
            assert any(block.extent is not None for stage in pipeline.stages for block in stage.store.blocks._blocks)


def test_only_the_families_tested_here_skip_the_self_check():
    assert {model_type for model_type, _, _ in FAMILIES.values()} == TESTED_FAMILIES


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("card", ["lazy", "cuda", "mps"])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_stays_near_stock(tiny, stock, family, card, dtype):
    skip_without_device(card)
    card = {"lazy": LazyCard, "cuda": lambda: Cuda(0), "mps": Metal}[card]()
    if dtype == torch.bfloat16 and not card.has_bf16 and not isinstance(card, LazyCard):
        pytest.skip("this card has no bf16")
    expected = stock_logits(stock(family), LONG)
    with open_pipeline(tiny(family), cards=(card,), dtype=dtype) as pipeline:
        logits = pipeline.forward(LONG, ForwardBatch.text(0, 0, len(LONG)), range(len(LONG)))
    # The median, as rounding sends a few tokens to other experts.
    assert (logits.cpu() - expected).abs().median() < 0.08 * expected.std()
