"""A pool as one volunteer, with real processes on loopback."""

import contextlib
import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from families import FAMILIES, write_checkpoint
from pools import open_pool
from potluck.errors import UsageError
from potluck.lending import JoinOptions
from processes import Command, forked, until
from volunteer_runs import Run, held_back

pytestmark = pytest.mark.xdist_group("pooled runs")
WIDE = {"hidden_size": 128, "intermediate_size": 512}  # so that a member's weights are more pieces than are ever away


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    model = write_checkpoint(
        tmp_path_factory.mktemp("wide") / "wide", "llama", FAMILIES["llama"][1] | WIDE, torch.bfloat16
    )
    with open_pool(model, idle_grace_s=2) as made:
        made.join("a")
        made.join("b", "--listen", "none")
        yield made


def in_step(gate):
    """A host whose volunteers wait for each round's result, so that timing changes nothing."""
    from potluck.volunteer import pacing

    pacing.steps_ahead = lambda *_: 0
    held_back(gate)


def open_run(folder, model, *options):
    folder.mkdir(exist_ok=True)
    return contextlib.closing(Run(folder, model, *options))


def weights_in(folder):
    (path,) = folder.glob("*.safetensors")
    return torch.cat([value.flatten() for _, value in sorted(load_file(path).items())])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        ["--lr", 0.01],
        ["--method", "full", "--lr", 0.001],
        ["--from-scratch"],
        ["--method", "full", "--lr", 0.001, "--fragments", 2],
        ["--dora", "--add-tokens", "squared", "--quant", "int8", "--lr", 0.01],
    ],
    ids=["lora", "full", "from scratch", "fragments", "dora and tokens"],
)
def test_the_result_is_that_of_one_machine_as_the_volunteer(pool, tmp_path, options):
    pool.ready("ab")
    model, found = pool.model, {}
    if "--from-scratch" in options:
        model = shutil.copytree(pool.model, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    for name, own in (("pooled", ["--pool", pool.invite]), ("alone", [])):
        with open_run(tmp_path / name, model, "--steps", 9, "--sync-every", 3, *options) as run:
            run.started.append(host := Command(*run.command, prepare=functools.partial(in_step, run.gate)))
            run.host = host
            until(lambda host=host: host.out or not host.running)
            first = weights_in(run.out / "latest")
            result = run.finish(volunteer := run.join(name, *own))
        found[name] = [*result["losses"], result["held_out_loss"]], weights_in(run.out) - first
        assert bool(re.search(r"Layers: . 0-1.*, . 2-3", volunteer.err)) == (name == "pooled")
    (losses, change), (expected_losses, expected_change) = found.values()
    assert losses == pytest.approx(expected_losses, abs=2e-3)
    assert losses[2] < losses[0] - 0.1
    # A value that is near the edge between two of an update's four levels may fall on either side.
    assert (change - expected_change).norm() < 0.05 * expected_change.norm()
    until(lambda: not any((pool.folder / name / "training").exists() for name in "ab"), 30)


@pytest.mark.sweep
def test_another_model_and_swapped_invites_are_refused(pool, tiny, tmp_path):
    pool.ready("ab")
    other = shutil.copytree(pool.model, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"hidden_act": "gelu"}))
    retrained = write_checkpoint(tmp_path / "retrained", "llama", FAMILIES["llama"][1] | WIDE, torch.bfloat16)
    weights = {name: 2 * value for name, value in load_file(retrained / "model.safetensors").items()}
    save_file(weights, retrained / "model.safetensors")
    causes = {tiny("llama"): "their configs differ.", other: "differ in hidden_act", retrained: "their weights differ"}
    for number, (model, cause) in enumerate(causes.items()):
        with open_run(tmp_path / str(number), model, "--steps", 2) as run:
            run.start_host()
            code, _, err = run.join("a", "--pool", pool.invite).wait()
            assert (code, cause in err, "the pool holds wide" in err) == (2, True, True), err
            if model == retrained:
                assert "Swap them" in forked("join", pool.invite, "--pool", run.out)[2]
                assert "--pool: this invite is to a training run" in forked("join", run.out, "--pool", run.out)[2]


@pytest.mark.sweep
def test_a_run_outlasts_a_killed_member_and_then_an_empty_pool(pool, tmp_path):
    def splits():
        return [line for line in volunteer.err.splitlines() if line.startswith("Layers:")]

    pool.ready("ab")
    with open_run(tmp_path, pool.model, "--method", "full", "--steps", 36, "--sync-every", 3, "--lr", 0.001) as run:
        run.start_host()
        volunteer = run.join("pooled", "--pool", pool.invite)
        run.reach(2)
        pool.members["b"].kill()
        run.reach(5)
        assert ("Interrupted (" in volunteer.err, splits()[-1]) == (True, "Layers: a 0-3.")
        pool.members["a"].kill()
        run.gate.write_text("8")
        until(lambda: "no members" in pool.status().problem)
        pool.join("a")
        run.reach(8)
        pool.join("b", "--listen", "none")  # which is put back to work in mid-run
        until(lambda: len([one for one in pool.status().members if one.layers and one.state == "ready"]) == 2)
        result = run.finish(volunteer)
    assert "b " in splits()[-1]
    tokens = [line["tokens"] for line in run.lines() if line["updates"]]
    assert tokens == pytest.approx([3 * 4 * 32] * 12, abs=31)  # the text's last example is short
    assert result["losses"][-1] < 0.5 * result["losses"][0]


def test_a_pool_takes_no_share():
    with pytest.raises(UsageError, match="--share cannot go with --pool"):
        JoinOptions(pool="invite", share="1/2")
    JoinOptions(pool="invite", share="all")
