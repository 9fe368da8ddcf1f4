"""Volunteers that are unplugged in the middle of a round: whole, with a slice, in a group, and with a pool."""

import contextlib
import functools
import json
import time

import pytest

from chargers import Charger, assert_rests, watchful
from pools import open_pool
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Length
from processes import Command, until
from volunteer_runs import Run, eager

STEPS = 8  # of a round


def counting(path):
    """It writes down each step's tokens, and stays in its third until the test lets it go on."""
    from potluck.training.learner import Learner

    learn = Learner.learn

    def counted(self, examples, step):
        with path.open("a") as file:
            print(sum(map(len, examples)), file=file)
        until(lambda: len(path.read_text().split()) < 3 or path.with_name("go on").exists(), 600)
        return learn(self, examples, step)

    Learner.learn = counted
    eager(paged=False)
    watchful()


def start_counting(run, name, *options, env=None, prepare=counting):
    """Return a volunteer once it is in its third step, and the file of its steps."""
    counts = run.folder / f"{name}'s counts"
    options = ["--dir", run.folder / name, "--name", f"-{name} b", "--threads", 1, "--device", "cpu", *options]
    volunteer = Command("join", run.out, *options, env=env, prepare=functools.partial(prepare, counts))
    run.started.append(volunteer)
    until(lambda: len(tokens_in(counts)) == 3 or not volunteer.running, 600)
    assert volunteer.running, volunteer.err
    return volunteer, counts


def tokens_in(counts):
    return [*map(int, counts.read_text().split())] if counts.exists() else []


def unplug(charger, *commands):
    """While they are at work."""
    charger.plug(False)
    until(lambda: all("time to rest" in one.err or not one.running for one in commands))


def said(command, text, times=1):
    until(lambda: command.err.count(text) >= times or not command.running, 600)
    assert command.running, command.err


@pytest.mark.parametrize("comes_back", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_every_step_is_delivered_before_it_rests(tiny, tmp_path, comes_back):
    charger = Charger(tmp_path)
    with contextlib.closing(Run(tmp_path, tiny("llama"), "--steps", 2 * STEPS, "--sync-every", STEPS)) as run:
        run.start_host()
        volunteer, counts = start_counting(run, "a", "--when-charging", env=charger.env)
        unplug(charger, volunteer)
        (tmp_path / "go on").touch()
        assert_rests(volunteer)
        run.reach(1)
        assert (run.lines()[0]["tokens"], len(tokens_in(counts))) == (sum(tokens_in(counts)), 3)
        if comes_back:
            charger.plug(True)
            said(volunteer, "Ready.", 2)  # it imports torch anew
            run.finish(volunteer)
            (own,) = json.loads((run.out / "ledger.json").read_text())["members"]
            assert (own["name"], own["updates"]) == ("-a b", 2)


def slow_with_a_slow_uplink(folder):
    """It falls to a half after two rounds, and then stays in the middle of a change to its base for a while."""
    from potluck.volunteer.worker import inner_loop, lean_base, strength

    add = lean_base.LeanBase._add

    def add_slowly(self, merged):
        self._disown()
        (folder / "changing").touch()
        until((folder / "go on").exists, 600)
        add(self, merged)

    lean_base.LeanBase._add = add_slowly
    inner_loop.may_step = lambda round, steps, ahead, done, version: version >= round  # so it has nothing to deliver
    inner_loop.fit_uplink = lambda brief, share, rate, round_s: share if rate == float("inf") else strength.Share(0.5)
    eager(paged=False)
    watchful()


@pytest.mark.sweep
def test_a_slice_keeps_its_base_through_a_rest(tiny, tmp_path):
    charger, options = Charger(tmp_path), ["--dir", tmp_path / "a", "--threads", 1, "--device", "cpu"]
    with contextlib.closing(Run(tmp_path, tiny("llama"), "--method", "full", "--steps", 24, "--sync-every", 2)) as run:
        run.start_host()
        prepare = functools.partial(slow_with_a_slow_uplink, tmp_path)
        run.started.append(a := Command("join", run.out, *options, "--when-charging", env=charger.env, prepare=prepare))
        run.gate.write_text("6")
        until(lambda: (tmp_path / "changing").exists() or not a.running, 600)
        charger.plug(False)
        time.sleep(2)  # in which it must not rest
        (tmp_path / "go on").touch()
        assert_rests(a)
        assert (tmp_path / "a" / "run" / "lean.json").exists()
        charger.plug(True)
        said(a, "Ready.", 2)
        assert "trains 1/2 of it, as it trained a slice before its rest" in a.err
        run.finish(a)
    assert not any(line["refused"] for line in run.lines())


def slow_to_sum(counts):
    from potluck.volunteer.worker.group_merger import GroupMerger

    send_sum = GroupMerger._send_sum

    def send_slowly(*arguments):
        counts.with_name("summing").touch()
        until(counts.with_name("sum").exists, 600)
        send_sum(*arguments)

    GroupMerger._send_sum = send_slowly
    counting(counts)


@pytest.mark.sweep
def test_a_merger_and_its_member_rest_once_the_host_has_their_sum(tiny, tmp_path):
    charger, options = Charger(tmp_path), ["--steps", 8, "--sync-every", 4, "--group-size", 2]
    with contextlib.closing(Run(tmp_path, tiny("llama"), *options)) as run:
        run.start_host()
        own = {"env": charger.env, "prepare": slow_to_sum}
        a, _ = start_counting(run, "a", "--when-charging", "--listen", "127.0.0.1:0", **own)
        b, _ = start_counting(run, "b", "--when-charging", **own)
        (tmp_path / "go on").touch()
        until((tmp_path / "summing").exists)
        unplug(charger, a, b)
        (tmp_path / "sum").touch()
        for volunteer in (a, b):
            assert_rests(volunteer)
        run.reach(1)
        line = run.lines()[0]
        assert (line["updates"], line["groups"], line["refused"]) == (2, 1, {})
        assert ("did not merge" in run.host.err, "Traceback" in a.err + b.err) == (False, False)


@pytest.mark.sweep
def test_a_merger_whose_time_is_up_takes_no_new_group(tiny, tmp_path):
    charger, options = Charger(tmp_path), ["--steps", 6, "--sync-every", 3, "--group-size", 2]
    with contextlib.closing(Run(tmp_path, tiny("llama"), *options)) as run:
        run.start_host()
        (tmp_path / "own").mkdir()
        a, _ = start_counting(run, "own/a", "--when-charging", "--listen", "127.0.0.1:0", env=charger.env)
        unplug(charger, a)
        for name in "bc":
            start_counting(run, name)
        (tmp_path / "go on").touch()
        said(run.host, "did not merge for its group (it is about to rest)")
        (tmp_path / "own" / "go on").touch()
        assert_rests(a)
        run.reach(1)
        assert (run.lines()[0]["updates"] >= 2, run.lines()[0]["groups"]) == (True, 0)


def join_pool(pool, name, *options):
    options = ["--dir", pool.folder / name, "--name", name, "--threads", 1, "--device", "cpu", *options]
    pool.members[name] = pool.start("join", pool.invite, *options, prepare=watchful)
    return pool.members[name]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("options", "first_rounds"),
    [(["--sync-every", STEPS], [3]), (["--sync-every", 2, "--method", "full", "--fragments", 2], [2, 1])],
    ids=["in mid-round", "after a fragment"],
)
def test_a_pools_steps_are_delivered_before_a_member_rests(tiny, tmp_path, options, first_rounds):
    charger = Charger(tmp_path)
    with (
        open_pool(tiny("llama"), env=charger.env) as pool,
        contextlib.closing(Run(tmp_path, tiny("llama"), "--steps", 2 * STEPS, *options)) as run,
    ):
        run.start_host()
        member = join_pool(pool, "a", "--when-charging")
        join_pool(pool, "b")
        pool.ready("ab")
        volunteer, _ = start_counting(run, "pooled", "--pool", pool.invite)
        unplug(charger, member)
        (tmp_path / "go on").touch()
        assert_rests(member)
        run.finish(volunteer)
    steps = [round(line["tokens"] / (4 * 32)) for line in run.lines()]  # the text's last example is short
    assert steps[: len(first_rounds)] == first_rounds


@pytest.mark.sweep
def test_a_volunteer_that_wakes_before_its_pool_waits_for_it(tiny, tmp_path):
    charger = Charger(tmp_path)
    with (
        open_pool(tiny("llama"), idle_grace_s=0) as pool,
        contextlib.closing(Run(tmp_path, tiny("llama"), "--steps", 2 * STEPS, "--sync-every", STEPS)) as run,
    ):
        run.start_host()
        member = pool.join("a")
        pool.ready("a")
        volunteer, counts = start_counting(run, "pooled", "--pool", pool.invite, "--when-charging", env=charger.env)
        unplug(charger, volunteer)
        (tmp_path / "go on").touch()
        assert_rests(volunteer)
        assert not pool.status().training
        member.kill()
        until(lambda: "no members" in pool.status().problem)
        charger.plug(True)
        said(volunteer, "Joined as", 2)
        pool.join("a")
        run.finish(volunteer)
        assert [line["updates"] for line in run.lines()] == [1, 1]
        assert run.lines()[0]["tokens"] == sum(tokens_in(counts))


@pytest.mark.sweep
def test_outside_its_hours_a_volunteer_is_checked_but_its_pool_may_be_empty(tiny, tmp_path):
    later = (time.localtime().tm_hour + 3) % 24
    with open_pool(tiny("llama")) as pool, contextlib.closing(Run(tmp_path, tiny("llama"), "--steps", 2)) as run:
        run.start_host()
        hours = "--hours", f"{later}-{later + 1}"
        assert "no members" in run.join("a", "--pool", pool.invite).wait()[2]
        said(run.join("b", "--pool", pool.invite, *hours), "Resting until")
        assert "does not hold the host's model" in run.join("c", "--model", tiny("gpt2"), *hours).wait(60)[2]


def test_one_that_leaves_early_does_not_end_the_round_for_the_others():
    rounds = Rounds(Length(100, sync_every=10))
    for name in "abc":
        rounds.arrive(name)
    a, b, c = (rounds.deal(name, name, Traffic(1000, 2000), 0, 0) for name in "abc")
    rounds.deliver(a, 1, 0, 0, 10)
    rounds.lose("a")
    assert [(rounds.due(now), rounds.called) for now in (10, 99)] == [(None, 0)] * 2
    for task in (b, c):
        rounds.deliver(task, 10, 0, 0, 100)
    assert rounds.due(100) == [a, b, c]
