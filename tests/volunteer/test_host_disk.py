"""The host's disk: the formula, and the peak of real runs."""

import contextlib
import functools
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from families import write_checkpoint
from potluck.cache import folder_bytes
from potluck.volunteer.host.disk import Footprint, disk_bytes
from processes import Command, forked, until
from volunteer_runs import Run


def test_seven_billion_weights_need_under_200_gb_for_any_crowd():
    """A bfloat16 model, a float32 result, and no memory for the weights, the gradient or 16,384 tokens' activations."""
    count, sizes = 7 * 10**9, {"": 7 * 10**9}
    footprint = Footprint(sizes, sizes, 2 * count, 2 * count, 4 * count, 4 * count, 4 * count + 4 * 16384 * 4096 * 32)
    footprint = replace(footprint, fragments=4)
    assert disk_bytes(footprint, 200) == disk_bytes(footprint, 1024) <= 200e9


def short_of_memory(out, is_large):
    """A host that keeps no weights or gradients in memory, and has room for two updates.

    It records the most that its files have held, the nameless spill file too, just before any of them is freed.
    """
    from potluck.memory.spill import spill_folder
    from potluck.memory.step_store import StepStore
    from potluck.memory.train_state import TrainState
    from potluck.volunteer.host import disk
    from potluck.volunteer.host.merger import Merger

    disk._LEAST_ROOM_BYTES, disk._LEAST_ROOM_UPDATES = 0, 2
    if is_large:
        disk._LARGE_BYTES = 0
    TrainState.load = lambda *_: False
    put, close, commit, most = StepStore.put, StepStore.close, Merger._commit, 0
    StepStore.put = lambda self, key, tensor, levels, *args, **kwargs: put(self, key, tensor, (), *args, **kwargs)
    StepStore.close = lambda self: (measure(), close(self))
    disk.Footprint = lambda *own: replace(Footprint(*own), spill_bytes=4 * sum(own[0].values()))  # unplanned

    def measure():
        nonlocal most
        size_bytes = 0
        with contextlib.suppress(FileNotFoundError):  # a folder of another thread's
            size_bytes = folder_bytes(out)
        for handle in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                target = os.readlink(handle)
                if target.endswith("(deleted)") and target.startswith((str(out), str(spill_folder()))):
                    size_bytes += 512 * handle.stat().st_blocks
        if size_bytes > most:
            most = size_bytes
            note("peaks", size_bytes)

    def note(name, value):
        with out.with_name(name).open("a") as file:
            file.write(f"{value}\n")

    def commit_and_die_once(self, state):
        commit(self, state)
        stage = "step" if state.stepped else "fold"
        if self._host_state.rounds.version > 1 and not out.with_name(stage).exists():
            note(stage, "")
            os._exit(9)

    Merger._commit = commit_and_die_once
    sys.addaudithook(lambda event, _: event in ("os.remove", "os.truncate", "os.rename") and measure())


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("is_large", "fragments"), [(True, 1), (False, 1), (True, 2)])
def test_the_peak_of_a_run_with_two_kills_is_what_the_host_said(tmp_path, is_large, fragments):
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3}
    model = write_checkpoint(tmp_path / "model", "llama", shape, torch.bfloat16)
    rounds = 10 * fragments if is_large else 18
    options = "--method", "full", "--steps", rounds, "--sync-every", 1, "--wait-for", 3, "--seq-len", 8
    with contextlib.closing(Run(tmp_path, model, *options, "--fragments", fragments)) as run:
        prepare = functools.partial(short_of_memory, run.out, is_large)
        said_bytes = json.loads(forked(*run.command, "--dry-run", prepare=prepare)[1])["disk_bytes"]
        run.started.append(host := Command(*run.command, prepare=prepare))
        until(lambda: host.out or not host.running, 300)
        volunteers = [run.join("a"), run.join("b"), run.join("c", "--share", "1/2")]
        for _ in ("fold", "step"):
            assert host.wait()[0] == 9, host.err
            run.started.append(host := Command(*run.command, prepare=prepare))
        run.host = host
        until(lambda: not host.running, 1200)
        result = run.finish(*volunteers)

    peak_bytes = max(map(int, (tmp_path / "peaks").read_text().split()))
    print(f"peak {peak_bytes:,}, said {said_bytes:,}")
    assert 0.85 * said_bytes < peak_bytes <= 1.01 * said_bytes  # logs and tokenizers are not in the formula
    assert result["losses"][-1] < result["losses"][0]
    members = json.loads((run.out / "ledger.json").read_text())["members"]
    assert sum(one["updates"] for one in members) == sum(line["updates"] for line in run.lines()) <= 3 * rounds
    assert {one.dtype for one in load_file(run.out / "latest" / "model.safetensors").values()} == {torch.float32}
