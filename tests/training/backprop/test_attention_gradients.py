"""Training through shared keys, per-layer inputs, streams, chunks and latent attention, against stock and peft."""

import pytest

from learning import assert_same, examples, gradients, learn, open_learner, stock_gradients
from pipelines import TILE_BYTES, open_meta_model
from potluck.errors import UnsupportedError
from potluck.planner.train_memory import Chunking
from potluck.training.options import Options
from potluck.training.targets import attach_adapter
from potluck.units import GIB

# With no memory nothing is taped, and a micro-batch is one or two examples.
SMALLEST = {"ram_bytes": 0, "chunking": Chunking(4 * TILE_BYTES, 19, 38), "cuts": (1,)}
ROOMY = {"chunking": Chunking(GIB, 1024, 1024)}


@pytest.mark.parametrize(
    ("family", "full", "settings"),
    [
        ("gemma3n", True, ROOMY),
        ("gemma4", False, SMALLEST),
        ("gemma4_moe", False, ROOMY),
        ("llama4", False, ROOMY),
        ("deepseek_v3", True, ROOMY),
    ],
)
def test_losses_and_gradients_equal_stock(written, family, full, settings):
    folder, _ = written(family)
    loss, expected = stock_gradients(folder, full, examples())
    with open_learner(folder, full, **settings) as pipeline:
        assert learn(pipeline, examples()) == pytest.approx(loss, rel=1e-5)
        assert_same(gradients(pipeline), expected, 1e-3)  # Gemma's scores are not scaled down, and magnify rounding


def test_an_adapters_dropout_leaves_altup_alone(written):
    with open_learner(written("gemma3n")[0], False, dropout=1e-9, **ROOMY) as pipeline:
        batch = examples((9,))
        assert learn(pipeline, batch, "step 1") == pytest.approx(pipeline.loss(batch) / batch[0].trained_tokens)


def test_a_family_with_an_indexer_is_refused_by_name(written):
    meta, _, _ = open_meta_model(written("deepseek_v32")[0])
    with pytest.raises(UnsupportedError, match=r"deepseek_v32 family but cannot train it.*indexer"):
        attach_adapter(meta, Options())
