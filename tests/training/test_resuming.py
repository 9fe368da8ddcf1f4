"""Stops of every kind, and what an output folder refuses."""

import errno
import itertools
import json
import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import potluck
from potluck.memory.disk_file import DiskFile
from potluck.memory.train_state import TrainState
from potluck.training import staging
from potluck.training.backprop.pipeline import TrainingPipeline
from potluck.training.folder import RunFolder
from potluck.training.optim.optimizers import rate_factor
from potluck.training.options import Hyperparams, Options, resolve_hyperparams
from potluck.training.order import Order

OPTIONS = {"device": "cpu", "method": "full", "steps": 3, "batch_size": 2, "lr": 1e-3, "holdout": 0.1, "save_every": 1}


@pytest.fixture(scope="module")
def run(tiny, chats):
    """GPT-2 has dropout, which must be the same after a stop."""
    return lambda out, model=None, data=chats, **changes: potluck.train(
        model or tiny("gpt2"), data, out, **OPTIONS | changes
    )


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return run(out).losses, (out / "model.safetensors").read_bytes(), out


def assert_ends_as_unbroken(run, out, unbroken):
    assert (run(out).losses, (out / "model.safetensors").read_bytes()) == unbroken[:2]
    assert sorted(os.listdir(out)) == sorted(os.listdir(unbroken[2]))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.sweep
def test_a_copy_of_the_folder_at_any_moment_ends_as_the_unbroken_run(run, tmp_path, unbroken, monkeypatch):
    """A kill leaves just such a copy. They are taken before each rename that matters, and amid a paged update."""
    out, copies, puts = tmp_path / "out", [], itertools.count()

    def copy():
        copies.append(shutil.copytree(out, tmp_path / str(len(copies))))

    def replace(source, target, real=os.replace):
        if target.name in ("potluck.json", "saved.json", "config.json") and out in target.parents:
            copy()
        real(source, target)

    def put(self, *arguments, real=TrainState.put):
        real(self, *arguments)
        if next(puts) == 200:
            self._transfers.drain()
            copy()

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        patch.setattr(TrainState, "put", put)
        patch.setattr(TrainState, "load", lambda *_: False)
        run(out)
    assert len(copies) == 9
    for folder in copies:
        assert_ends_as_unbroken(run, folder, unbroken)


def test_ctrl_c_saves_the_last_whole_step(run, tmp_path, unbroken, monkeypatch):
    calls = itertools.count()

    def squared_norm(self, real=TrainingPipeline.squared_norm):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return real(self)

    monkeypatch.setattr(TrainingPipeline, "squared_norm", squared_norm)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, save_every=None)
    assert json.loads((tmp_path / "state" / "saved.json").read_text())["step"] == 2
    with pytest.raises(potluck.UsageError, match=r"holds another run: --lr was 0.001"):
        run(tmp_path, lr=0.1)
    assert_ends_as_unbroken(run, tmp_path, unbroken)


def test_a_stopped_run_may_change_its_dtype_but_not_its_base(run, llama_copy, tmp_path):
    def stop(_):
        raise KeyboardInterrupt

    out, file = tmp_path / "out", llama_copy / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        run(out, llama_copy, on_step=stop)
    original = file.rename(tmp_path / "original")
    save_file({name: weight * 1.5 for name, weight in load_file(original).items()}, file)
    with pytest.raises(potluck.UsageError, match="the model's weights were different"):
        run(out, llama_copy)
    original.replace(file)
    run(out, llama_copy, dtype="bfloat16")
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    with pytest.raises(potluck.UsageError, match="--dtype was bfloat16"):
        run(out, llama_copy)


def test_a_disk_that_fills_stops_the_run_and_loses_only_the_unsaved(run, tmp_path, unbroken, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(potluck.PotluckError, match="the disk is full. The last saved"):  # noqa: RUF043
        run(tmp_path, on_step=lambda _: patch.setattr(DiskFile, "write", fail))
    assert_ends_as_unbroken(run, tmp_path, unbroken)


def test_too_little_disk_is_refused_before_starting(run, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "free_bytes", lambda _: 10**6)
    with pytest.raises(potluck.PotluckError, match=r"needs \d MiB more on the disk .* 977 KiB free"):
        run(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_loss_that_is_not_finite_stops_the_run_with_its_state_as_it_was(run, tmp_path):
    saved = {}

    def remember(_):
        file = tmp_path / "state" / json.loads((tmp_path / "state" / "saved.json").read_text())["file"]
        saved.update({path: path.read_bytes() for path in (file, tmp_path / "state" / "saved.json")})

    with pytest.raises(potluck.PotluckError, match=r"at step 2 is (nan|inf).* Step 1 is saved"):
        run(tmp_path, lr=1e30, on_step=remember)
    assert saved and all(path.read_bytes() == data for path, data in saved.items())
    assert not (tmp_path / "model.safetensors").exists()


def test_a_finished_run_is_repeated_or_refused_and_never_changed(run, tiny, chats, tmp_path, unbroken):
    out, before = unbroken[2], contents(unbroken[2])
    moved = shutil.copytree(tiny("gpt2"), tmp_path / "moved")
    assert run(out, save_every=2).losses == run(out, model=moved).losses == unbroken[0]
    (tmp_path / "other.jsonl").write_text(chats.read_text().replace("7", "8"))
    for changes, message in [
        ({"steps": 4}, "--steps was 3"),
        ({"shuffle": False}, "--no-shuffle was not given"),
        ({"data": tmp_path / "other.jsonl"}, "the data was different"),
        ({"model": tiny("llama")}, "the model was different"),
    ]:
        with pytest.raises(potluck.UsageError, match=message):
            run(out, **changes)
    assert contents(out) == before
    for taken in (moved, moved / "config.json"):
        with pytest.raises(potluck.UsageError, match="overwrites nothing"):
            run(taken)


def test_a_second_run_in_the_same_folder_is_refused(run, tmp_path, unbroken):
    late = RunFolder(tmp_path)  # which found it empty

    def again(_):
        with pytest.raises(potluck.UsageError, match="another potluck is training"), late.claimed({}):
            pass
        with pytest.raises(potluck.UsageError, match="another potluck is training"):
            run(tmp_path)

    assert run(tmp_path, on_step=again).losses == unbroken[0]
    with pytest.raises(potluck.UsageError, match="has just trained"), late.claimed({}):
        pass
    assert_ends_as_unbroken(run, tmp_path, unbroken)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 1}, "only one of"),
        ({"lr": float("nan")}, "--lr must be more than 0"),
        ({"holdout": 5}, "--holdout must be a share"),
        ({"holdout": 0.99}, "leaves none"),
        ({"quant": "int4"}, "--quant is for --method lora"),
        ({"seq_len": 257}, "holds 256"),
        ({"method": "lora", "target_modules": "q_proj"}, "linear modules are c_attn, c_proj, c_fc"),
        ({"ram": "50MiB"}, "needs at least"),
    ],
    ids=range(8),
)
def test_a_mistake_leaves_nothing_behind(run, tmp_path, changes, message):
    with pytest.raises(potluck.UsageError, match=message):
        run(tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


@given(st.integers(2, 150), st.integers(1, 9), st.integers(0, 3))
def test_each_epoch_takes_every_example_once_and_none_that_is_held_out(examples, batch_size, seed):
    kept = examples - examples // 4
    hyperparams = Hyperparams(examples - kept, 2 * kept, batch_size, 1, 0)
    order = Order(examples, hyperparams, True, seed)
    drawn = [index for step in range(hyperparams.steps) for index in order.batch(step)]
    held = [order.example(place) for place in order.held_out()]
    assert sorted(drawn[:kept] + held) == sorted(drawn[kept:] + held) == list(range(examples))
    assert kept < 12 or sorted(drawn[:kept]) != drawn[:kept] != drawn[kept:]


def test_lengths_and_defaults():
    def hyperparams(**options):
        return resolve_hyperparams(Options(**options), 100_000, 100_000 * 256, 2048)

    assert (
        hyperparams(tokens=256 * 80).steps
        == hyperparams(epochs=0.0008, holdout=0).steps
        == hyperparams(steps=10).steps
        == 10
    )
    assert (hyperparams().batch_size, hyperparams(method="full").batch_size, hyperparams().held_out) == (8, 64, 128)


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 3 / 4, 1 / 4])],
)
def test_the_rate_warms_up_and_falls_and_is_never_zero(schedule, after_warmup):
    assert [rate_factor(schedule, step, 2, 5) for step in range(5)] == pytest.approx([0.5, 1, *after_warmup])
