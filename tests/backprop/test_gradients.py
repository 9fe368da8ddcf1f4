"""Losses and gradients against stock transformers and peft, in float32."""

import functools
import shutil

import pytest

from chains import TILE_BYTES, open_skeleton
from families import FAMILIES, load_stock
from learning import assert_same, examples, gradients, learn, open_learner, stock_loss, with_peft
from potluck.planner.training import Grain
from potluck.training.targets import choose_targets
from potluck.units import GIB

# With no memory every tile streams and everything spills. Then a micro-batch is one or two examples, in two sweeps.
SMALLEST = {"ram_bytes": 0, "grain": Grain(4 * TILE_BYTES, 19, 38), "cuts": (1,)}


@pytest.fixture(scope="module")
def quiet(tiny, tmp_path_factory):
    """A family's checkpoint without dropout."""

    @functools.cache
    def make(family):
        folder = shutil.copytree(tiny(family), tmp_path_factory.mktemp(family) / "model")
        (folder / "config.json").write_text((folder / "config.json").read_text().replace('pdrop": 0.1', 'pdrop": 0.0'))
        return folder

    return make


def stock_gradients(folder, full, batch):
    model = load_stock(folder)
    trained = dict(model.named_parameters())
    if not full:
        model, trained = with_peft(model, choose_targets(open_skeleton(folder)[0], ()))
    loss = stock_loss(model, batch)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in trained.items()}


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_equal_stock(quiet, family, full):
    loss, expected = stock_gradients(quiet(family), full, examples())
    for settings in ({"grain": Grain(GIB, 1024, 1024)}, SMALLEST):
        with open_learner(quiet(family), full, **settings) as chain:
            assert learn(chain, examples()) == pytest.approx(loss, rel=1e-5)
            assert chain.squared_norm() == pytest.approx(
                sum(float(one.square().sum()) for one in expected.values()), rel=1e-3
            )
            assert_same(gradients(chain), expected)
