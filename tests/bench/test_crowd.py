"""The benchmark's crowd is the product's: its model against transformers, and its rounds against the real classes."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from bench.crowd.averaging import Recipe, averaged_loss, worth
from bench.crowd.real_host import FlatWeights, RealHost
from bench.crowd.replicas import Replicas, step_rates, train_together
from bench.crowd.setting import Setting, Timing
from bench.crowd.stacked_host import StackedHost
from bench.crowd.tiny_llama import HEAD_WIDTH, Corpus, TinyLlama
from potluck.training.optim import optimizers
from potluck.updates.update_file import Header
from potluck.volunteer import inner_rules
from potluck.volunteer.replica import Replica

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def corpus():
    return Corpus((Path(__file__).parents[2] / "LICENSE").read_text(), 0)


def distance(values, expected, start=0):
    return float((values - expected).norm() / (expected - start).norm())


def test_the_tiny_llama_steps_as_transformers_does_with_our_optimisers(corpus):
    tiny = TinyLlama(corpus.vocabulary)
    config = transformers.LlamaConfig(
        vocab_size=tiny.vocabulary,
        hidden_size=tiny.width,
        intermediate_size=tiny.hidden,
        num_hidden_layers=tiny.layers,
        num_attention_heads=tiny.width // HEAD_WIDTH,
    )
    stock = transformers.LlamaForCausalLM(config)
    start = tiny.initial(0) + 0.2 * torch.randn(sum(tiny.sizes.values()), generator=torch.Generator().manual_seed(1))
    expected, state = start.clone(), torch.stack([start, 0 * start, 0 * start])
    weights = dict(stock.named_parameters())
    for name, values in tiny.named(expected).items():
        weights[name].data = values.view(-1, tiny.width).T if "down" in name else values.view_as(weights[name])
    moments = {name: torch.zeros(2, *weight.shape) for name, weight in weights.items()}
    for step, batch in enumerate(torch.from_numpy(corpus.draws(0, 24)).long().split(8)):
        loss = torch.nn.functional.cross_entropy(stock(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        assert tiny.loss(expected, corpus.draws(8 * step, 8)) == pytest.approx(loss.item(), rel=1e-5)
        grads = torch.autograd.grad(loss, list(weights.values()))
        scale = optimizers.clip_scale(float(torch.nn.utils.get_total_norm(grads)), 1.0)
        update = optimizers.Update(step + 1, 0.01, scale, momentum=0.8)
        for (name, weight), grad in zip(weights.items(), grads, strict=True):
            mean, square = moments[name]
            if "_proj" in name:
                direction = optimizers.muon_direction(grad, mean, update)
                optimizers.orthogonalise(direction)
                optimizers.muon_step(weight.data, direction, update)
            else:
                optimizers.adamw_step([weight.data], [grad], [mean], [square], update)
    tiny.train(state, corpus.draws(0, 24), [0.01] * 3, 0, momentum=0.8)
    assert distance(state[0], expected, start) < 1e-3


@pytest.mark.parametrize("fragments", [1, 2])
def test_stacked_replicas_are_real_ones(corpus, tmp_path, fragments):
    setting = Setting(corpus, 0, volunteers=3, steps=10, timing=Timing(fragments, 5, 0.5))
    start, rates = setting.model.initial(0), step_rates(setting)
    stacked, state = Replicas(setting, start), torch.stack([start, 0 * start, 0 * start])
    real = Replica(tmp_path, FlatWeights(setting, state[0]))

    def reader(flat):
        return lambda span: setting.model.named(flat)[span.name].clone()

    real.rebase(reader(start))
    momentum = inner_rules.muon_momentum(2 * fragments, 3)
    for step in range(setting.steps):
        stacked.train_to(step + 1)
        first = corpus.draws(step * setting.volunteers * setting.batch, setting.batch)
        setting.model.train(state, first, rates[step : step + 1], step, None, momentum)
        real.has_progress = True
        if step % 2:
            stacked.send(cargo := setting.cargo(step // 2))
            real.send(tmp_path / "update", Header("base", {"id": 1}), cargo.sizes)
            real.keep(tmp_path / "update", inner_rules.kept_share(3))
        elif step:
            stacked.rebase(start * (1 + step / 100), cargo.columns)
            real.rebase(reader(start * (1 + step / 100)), only=cargo.sizes)
    real.close()
    assert distance(stacked.weights[0], state[0], start) < 0.02


@pytest.mark.parametrize("crowd", [{}, {"share": 0.25}, {"group_size": 8}], ids=["whole", "slices", "a group"])
def test_the_stacked_host_is_the_real_one(corpus, tmp_path, crowd):
    setting = Setting(corpus, 0, volunteers=8, steps=288, timing=Timing(4, 144, 0), **crowd)
    stacked, real = StackedHost(setting), RealHost(setting, tmp_path)
    start = real.base
    replicas = Replicas(setting, start)
    for number in range(6):
        replicas.train_to(2 * number + 2)
        updates = replicas.send(setting.cargo(number))
        for host in (stacked, real):
            host.close_round(number, *updates)
        replicas.rebase(real.base, setting.cargo(number).columns)
    assert distance(stacked.base, real.base, start) < 0.1


def test_worth_is_interpolated_in_the_logarithm():
    assert worth(2.5, {1: 4.0, 4: 3.0, 16: 2.0}) == pytest.approx(8)


@pytest.mark.sweep
def test_volunteers_with_saboteurs_learn_more_than_one_machine(corpus, tmp_path):
    setting = Setting(corpus, 0, 10, Timing(4, 100, 1.5), group_size=5, attacks=("reversed", "huge"), steps=300)
    host = RealHost(setting, tmp_path)
    alone = min(averaged_loss(corpus, 0, 1, Recipe(rate, 0.9, "linear"), 300) for rate in (0.01, 0.02))
    assert train_together(setting, host) < alone
    assert host.false_mergers
    assert host.false_mergers <= {8, 9}
    assert host.ledger["9"].dropped
