"""Hosting, joining and merging from Python."""

import dataclasses
import inspect
import logging
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import potluck
from potluck.cli.join import JoinFlags
from potluck.cli.train_flags import VolunteerFlags
from potluck.lending import JoinOptions
from potluck.net.membership import power
from potluck.net.transport.address import Address
from potluck.net.transport.invite import Invite
from potluck.volunteer.host.options import HostOptions
from processes import until

ROOT = Path(__file__).parents[1]
CPU = {"device": "cpu", "threads": 1}


def script(program, folder=None):
    """A program in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-c", program], cwd=folder, env=environment, stdout=subprocess.PIPE)


class Work:
    """Source that a job's process runs without importing this module. `report` is its messenger."""

    def __init__(self, source):
        self._source = source

    def __reduce__(self):
        return eval, (f"lambda report: exec({self._source!r}, {{'report': report}})",)


def test_the_functions_take_every_flag_of_the_commands():
    flags = inspect.get_annotations(JoinFlags)
    assert {name: getattr(JoinFlags, name) for name in flags} == dataclasses.asdict(JoinOptions())
    assert dataclasses.asdict(VolunteerFlags()) == dataclasses.asdict(HostOptions()) | {"volunteers": False}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(potluck.join, "x", announce="a.example:1"), "--announce needs --listen"),
        (partial(potluck.join, "x", wait_for_host=60), "--wait-for-host: cannot read the time '60'"),
        (partial(potluck.join, "x", max_up=10), "cannot read the rate '10'"),
        (partial(potluck.join, "x", listen=("a", 1)), "--listen must be HOST:PORT"),
        (partial(potluck.join, "x", quant="int3"), "--quant must be"),
        (partial(potluck.join, "x", ram="4"), "has no unit"),
        (partial(potluck.join, "x"), "neither an invite nor a file"),
        (partial(potluck.host, "m", "d", "o", wait_for=0), "--wait-for must be from 1"),
        (partial(potluck.host, "m", "d", "o", sync_every=2.5), "--sync-every must be from 1"),
        (partial(potluck.host, "m", "d", "o", pool="x"), "--pool cannot go with"),
        (partial(potluck.host, "m", "d", "o", max_up=10), "cannot read the rate '10'"),
        (partial(potluck.host, "m", "d", "o", listen=("a", 1)), "--listen must be HOST:PORT"),
        (partial(potluck.host, "m", "d", "o", rank=0), "--rank must be"),
        (partial(potluck.host, "m", "absent.txt", "o"), "absent.txt"),
        (partial(potluck.host_pool, "m", "o", quant="int3"), "--quant must be"),
        (partial(potluck.merge, [], "o"), "nothing to merge"),
        (partial(potluck.merge, "absent", "o"), "no file or folder named absent"),
        (partial(potluck.merge, ["a"], "o", bits=4), "--bits is for an update file"),
        (partial(potluck.merge, ["a"], "o.safetensors", bits=3), "--bits must be"),
        (partial(potluck.merge, ["a"], "o", dtype="int8"), "--dtype must be"),
    ],
)
def test_a_mistake_is_raised_by_the_call(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(potluck.UsageError, match=message):
        call()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("is_run", "options", "message"),
    [
        (False, {"share": 0.5}, "--share is for a run"),
        (False, {"pool": "x"}, "Swap them"),
        (True, {"pool": "x"}, "--pool: 'x' is neither an invite"),
        (True, {"when_charging": True}, "--when-charging needs a battery"),
    ],
)
def test_a_join_that_cannot_work_is_refused_by_the_call(is_run, options, message, monkeypatch):
    monkeypatch.setattr(power, "is_plugged_in", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as host, pytest.raises(potluck.UsageError, match=message):
        potluck.join(str(Invite("ab" * 32, "cd" * 16, (Address(*host.getsockname()),), is_run)), **options).stop()


def test_a_job_passes_on_notes_warnings_rounds_and_its_error(caplog):
    caplog.set_level(logging.INFO, "potluck")
    source = "report.note('n'); report.warn('w'); report.round({'step': 1})\n"
    source += "import potluck; raise potluck.BudgetError('too little', 7)"
    lines = []
    with pytest.warns(UserWarning, match="^w$"), potluck.Job(Work(source), lines.append) as job:
        until(lambda: not job.running)
    with pytest.raises(potluck.BudgetError, match="too little") as raised:
        job.wait()
    assert (raised.value.needed_bytes, lines) == (7, [{"step": 1}])
    assert caplog.messages == ["n", "A job has failed: too little"]


def test_a_job_that_is_stopped_tidies_up(tmp_path):
    source = "import time\ntry:\n report.show_invite('i'); time.sleep(600)\n"
    source += f"finally:\n open({str(tmp_path / 'f')!r}, 'w')"
    with potluck.Job(Work(source)) as job:
        until(lambda: job.invite)
        with pytest.raises(TimeoutError):
            job.wait(0.01)
        assert job.running
    assert (job.running, job.wait(), (tmp_path / "f").exists()) == (False, None, True)


def test_a_job_that_dies_or_whose_callback_fails_is_an_error():
    with pytest.raises(potluck.PotluckError, match="ended with code -9"):
        potluck.Job(Work("import os; os.kill(os.getpid(), 9)")).wait()
    with pytest.raises(KeyError):
        potluck.Job(Work("import time; report.round({}); time.sleep(600)"), lambda line: line["loss"]).wait(120)


def test_a_job_needs_no_torch_in_its_caller_and_ends_with_it():
    waits = "import time, os; report.show_invite(os.getpid()); time.sleep(600)"
    program = f"import sys, time, potluck\n{inspect.getsource(Work)}\njob = potluck.Job(Work({waits!r}))\n"
    program += "while not job.invite: time.sleep(0.01)\n"
    program += "print(job.invite, 'torch' in sys.modules, flush=True)\njob.wait()"
    with script(program) as caller:
        pid, has_torch = caller.stdout.readline().split()
        job = psutil.Process(int(pid))
        caller.kill()
    assert has_torch == b"False"
    until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE, 60)


@pytest.mark.sweep
def test_the_manuals_example(tiny, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    (tmp_path / "data.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(260)))
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny("llama")))
    with script(example.replace("examples/pirate.jsonl", "data.txt"), tmp_path) as program:
        invite, losses, tokens = program.communicate()[0].decode().splitlines()
    assert (program.returncode, invite.split()[-1][:8], len(losses.split(","))) == (0, "potluck-", 3)
    assert int(tokens) > 0
    assert (tmp_path / "shared" / "adapter_model.safetensors").exists()


@pytest.mark.sweep
def test_a_stopped_host_goes_on_and_a_volunteer_gives_up_on_it_meanwhile(tiny, tmp_path):
    (data := tmp_path / "data.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(260)))
    options = {"steps": 10_000, "sync_every": 2, "seq_len": 16, "batch_size": 2, "lr": 1e-4, "listen": "127.0.0.1:0"}
    lines = []
    start = partial(potluck.host, tiny("llama"), data, tmp_path / "run", on_step=lines.append, **options, **CPU)
    with start() as host, potluck.join(host.invite, folder=tmp_path / "a", wait_for_host="1s", **CPU) as volunteer:
        until(lambda: len(lines) > 1 or not volunteer.running, 600)
        host.stop()
        with pytest.raises(potluck.PotluckError, match="the host has been gone"):
            volunteer.wait(300)
    assert (host.wait(), any((tmp_path / "a" / "run" / "store").iterdir())) == (None, True)
    reached = lines[-1]["step"]
    with start() as again, potluck.join(again.invite, folder=tmp_path / "a", **CPU):
        until(lambda: lines[-1]["step"] > reached + 2, 600)
    steps = [line["step"] for line in lines]
    assert (again.invite, steps) == (host.invite, sorted(set(steps)))


@pytest.mark.sweep
def test_a_pool_answers_and_its_member_gives_up_on_a_stopped_host(tiny, tmp_path):
    ask = {"prompt": "Hi", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with potluck.load(tiny("llama"), **CPU) as model:
        alone = model.generate(**ask).token_ids
    with (
        potluck.host_pool(tiny("llama"), tmp_path / "host", listen="127.0.0.1:0") as host,
        potluck.join(host.invite, folder=tmp_path / "a", wait_for_host="1s", **CPU) as member,
    ):
        until(lambda: '"layers": {}' not in (tmp_path / "host" / "host.json").read_text(), 600)
        with potluck.load(tiny("llama"), pool=host.invite, **CPU) as model:
            assert model.generate(**ask).token_ids == alone
        host.stop()
        with pytest.raises(potluck.PotluckError, match="the host has been gone"):
            member.wait(300)
