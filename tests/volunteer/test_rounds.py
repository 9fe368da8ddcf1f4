"""The host's decisions, alone and in the simulator."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.simulator import Arithmetic, Machine, Simulation
from potluck.volunteer import pacing
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.messages import KEPT_GENERATIONS, Blob, Generation
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Length
from potluck.volunteer.update_filter import MOST_STRIKES

TRAFFIC = Traffic(1000, 2000)


class Recorder(Arithmetic):
    def __init__(self):
        self.rounds = []

    def merge(self, rounds, tasks):
        used = super().merge(rounds, tasks)
        self.rounds.append([task for task, own in zip(tasks, used, strict=True) if own])
        return used


def simulate(length, speeds, churn=lambda _: None):
    machines = [Machine(str(number), step_s) for number, step_s in enumerate(speeds)]
    simulation = Simulation(Rounds(length), TRAFFIC, machines, 0.5, Recorder(), churn)
    simulation.run(1e5)
    assert simulation.rounds.ended
    return simulation.rounds, simulation.arithmetic.rounds


@settings(max_examples=25)
@given(st.lists(st.floats(0.5, 6), min_size=1, max_size=7), st.integers(0, 99), st.booleans())
def test_no_batch_is_trained_twice_and_none_is_lost(speeds, seed, shared):
    chance = random.Random(seed)

    def churn(simulation):
        simulation.replace(chance.choice(simulation.machines), f"new {simulation.rounds.version}")

    rounds, merged = simulate(Length(100, shared, 7), speeds, churn)
    trained = [batch for tasks in merged for task in tasks for batch in task.batches]
    out = [batch for task in rounds.tasks.values() for batch in task.batches]
    assert sorted([*trained, *out, *rounds.returned]) == list(range(rounds.dealt))
    assert all(task.round >= rounds.version - 2 for task in rounds.tasks.values())
    assert sorted(trained) == list(range(100)) if shared else len(merged) == 15


def test_a_slow_machine_takes_fewer_steps_and_holds_nobody_up():
    _, merged = simulate(Length(200, sync_every=20), [1, 1, 1, 4])
    steps = [{task.peer: len(task.batches) for task in tasks} for tasks in merged]
    assert [own["0"] for own in steps] == [20] * 10
    assert all(4 <= own["3"] <= 8 for own in steps)


def dealt_to(names="abcd"):
    rounds = Rounds(Length(100, sync_every=10))
    for name in names:
        rounds.arrive(name)
    return rounds, {name: rounds.deal(name, name, TRAFFIC, 0, 0) for name in names}


def test_a_round_waits_for_a_quorum_and_then_for_a_deadline():
    rounds, tasks = dealt_to()
    rounds.deliver(tasks["a"], 10, 0, 0, 100)
    assert (rounds.due(100), rounds.due(300), rounds.called) == (None, None, 0)
    rounds.deliver(tasks["b"], 10, 0, 0, 300)
    assert [(rounds.due(now), rounds.called) for now in (300, 359, 361, 450)] == [(None, 0)] * 2 + [(None, 1)] * 2
    assert rounds.due(452) == [tasks["a"], tasks["b"]]
    rounds.close(rounds.due(452), [True, False])
    assert (rounds.awaited("c", "c"), rounds.awaited("c", "d")) == (tasks["c"], None)
    assert rounds.deal("a", "next", TRAFFIC, 0, 452).batches == tasks["b"].batches


def test_those_with_strikes_cannot_cut_a_round_short_nor_others_stall_it():
    rounds, tasks = dealt_to()
    for name in "ab":
        rounds.ledger[name].strikes = 1
        rounds.deliver(tasks[name], 10, 0, 0, 1)
    assert [rounds.due(now) or rounds.called for now in (1, 99)] == [0, 0]
    rounds.deliver(tasks["c"], 10, 0, 0, 100)
    assert [rounds.due(now) or rounds.called for now in (399, 401)] == [0, 1]


def test_one_who_is_first_into_a_round_is_not_its_quorum():
    rounds, tasks = dealt_to("a")
    for name in "bcd":
        rounds.arrive(name, 5e-324)
    rounds.deliver(tasks["a"], 10, 0, 0, 10)
    assert [rounds.due(now) or rounds.called for now in (10, 30)] == [0, 0]
    assert rounds.deal("a", "next", TRAFFIC, 0, 30).round == 1


def test_one_who_never_sends_holds_up_only_itself():
    rounds, _ = dealt_to("a")
    rounds.hold("a", ["a"], 10)
    assert (rounds.due(10), rounds.due(1000), rounds.called) == (None, None, 1)
    rounds.arrive("b")
    assert rounds.due(1000) == []


@pytest.mark.parametrize("how", ["vanishes", "is late"])
def test_an_epoch_ends_whole_whatever_becomes_of_its_last_batches(how):
    rounds = Rounds(Length(20, True, 10))
    a, b = (rounds.arrive(name) or rounds.deal(name, name, TRAFFIC, 0, 0) for name in "ab")
    rounds.deliver(a, 10, 0, 0, 10)
    if how == "vanishes":
        rounds.lose("b")
    rounds.close(next(filter(None, map(rounds.due, range(10, 99)))), [True])
    assert not rounds.ended
    rounds.lose("b")
    rounds.deliver(again := rounds.deal("a", "again", TRAFFIC, 0, 100), 10, 1, 0, 110)
    rounds.close(rounds.due(110), [True])
    assert (again.batches, rounds.ended) == (b.batches, True)


def test_a_dropped_volunteers_batches_are_dealt_again():
    rounds, tasks = dealt_to("ab")
    rounds.deliver(tasks["a"], 10, 0, 0, 10)
    rounds.ledger["b"].strikes = MOST_STRIKES
    rounds.close([tasks["a"]], [True])
    assert (rounds.tasks, rounds.returned) == ({}, tasks["b"].batches)


def test_a_run_with_nobody_in_it_waits():
    rounds, tasks = dealt_to("a")
    rounds.lose("a")
    assert (rounds.due(1e9), rounds.called) == (None, 0)
    rounds.arrive("a")
    rounds.hold("a", (), 1e9)
    again = rounds.deal("a", "again", TRAFFIC, 0, 1e9)
    assert (again.round, again.batches, rounds.due(1e9 + 1)) == (0, tasks["a"].batches, None)
    rounds.arrive("b")
    rounds.deliver(rounds.deal("b", "b", TRAFFIC, 0, 1e9), 10, 0, 0, 1e9 + 100)
    assert [rounds.due(1e9 + now) or rounds.called for now in (100, 121)] == [0, 1]


def test_a_round_is_longer_for_a_slower_link_or_more_volunteers():
    def steps(rate, count):
        return pacing.round_steps(Traffic(10**8, 2 * 10**8, rate).exchange_s(count, 0), 5, 10**6)

    assert 15 < steps(1e8, 10) < steps(1e8, 100) < steps(1e7, 30) < steps(1e7, 100) == 2 * 3600 / 5
    assert (steps(1e7, 200), steps(1e6, 200)) == (2 * 4000 / 5, 12 * 3600 / 5)  # twice the exchange, within a limit


def test_the_hosts_state_comes_back_whole_and_names_a_way_from_any_base(tmp_path):
    host_state, blob = HostState(dealt_to()[0], []), lambda number: Blob(name=f"{number:x}", size_bytes=1)
    for version in range(40):
        host_state.add(
            Generation(version=version, base=blob(version), merged=blob(1000 + version) if version else None)
        )
        # A newcomer makes the first base itself, so it takes a snapshot only once that is out of reach.
        assert host_state.way(())[0].version == (0 if version < KEPT_GENERATIONS else version - version % 8)
        for held in range(version + 1):
            first, *rest = host_state.way((blob(held).name,))
            assert first.version == held or first.base.name in host_state.blobs()
            assert ([first, *rest][-1].version, {one.merged.name for one in rest} <= host_state.blobs()) == (
                version,
                True,
            )
    host_state.write(tmp_path)
    assert HostState.read(tmp_path) == host_state
    path = tmp_path / "crowd.json"
    path.write_text(path.read_text().replace('"version": 2', '"version": 3', 1))
    with pytest.raises(ValueError, match="format version 3"):
        HostState.read(tmp_path)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("used", "undone"), [(False, False), (True, True)])
def test_an_empty_or_undone_round_does_not_count(shared, used, undone):
    rounds, places = Rounds(Length(30, shared, 10)), []
    rounds.arrive("a")
    task = rounds.deal("a", "0", TRAFFIC, 0, 0)
    while not rounds.ended:
        wasted, name = rounds.version in (0, 3), f"{rounds.version + 1}"
        rounds.deliver(task, 10, rounds.version, 0, 1)
        due = rounds.due(1)
        following = rounds.deal("a", name, TRAFFIC, 0, 1)  # before the round closes, as a volunteer does
        if not wasted:
            places.append(task.batches[0] if shared else rounds.planned[rounds.version].first)
        rounds.close(due, [used or not wasted], undone and wasted)
        task = following or rounds.deal("a", name, TRAFFIC, 0, 1)
    assert (sorted(places), rounds.version) == ([0, 10, 20], 5)
