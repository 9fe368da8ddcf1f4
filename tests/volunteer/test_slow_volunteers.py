"""A volunteer that is too slow for its run's rounds, which must not work in vain without a word."""

import contextlib
import functools

import pytest

from processes import Command, until
from volunteer_runs import Run, eager

pytestmark = pytest.mark.sweep


def stalling(folder, what):
    """Its steps, or its changes to the base, wait for the test."""
    from potluck.training.learner import Learner
    from potluck.volunteer.worker import inner_loop
    from potluck.volunteer.worker.fetcher import Fetcher

    owner, name = (Learner, "learn") if what == "step" else (Fetcher, "_advance")
    work = getattr(owner, name)

    def stalled(*arguments):
        until((folder / "go on").exists, 600)
        return work(*arguments)

    setattr(owner, name, stalled)
    inner_loop._NOTE_EVERY_S = 0
    eager(paged=False)


@pytest.mark.parametrize("what", ["step", "download"])
def test_it_is_told(tiny, tmp_path, what):
    with contextlib.closing(Run(tmp_path, tiny("llama"), "--steps", 12, "--sync-every", 2, "--wait-for", 2)) as run:
        run.start_host()
        own = "--dir", tmp_path / "slow", "--threads", 1, "--device", "cpu"
        run.started.append(slow := Command("join", run.out, *own, prepare=functools.partial(stalling, tmp_path, what)))
        quick = run.join("quick")
        run.reach(4)
        if what == "step":
            (tmp_path / "go on").touch()
        words = "for round 1 came too late" if what == "step" else "ended before this machine had caught up"
        until(lambda: words in slow.err, 60)
        (tmp_path / "go on").touch()
        run.finish(slow, quick)
    assert "too slow" not in quick.err
