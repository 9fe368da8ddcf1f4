"""Who merges for whom, alone and in the simulator."""

from dataclasses import replace

import pytest

from bench.simulator import Costs, Machine, Simulation
from potluck.volunteer.groups.grouping import Grouping
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.slices import Slice
from potluck.volunteer.tasks import Length

LARGE = Traffic(1_860_000_000, 3_610_000_000, 200e6 / 8, 1800)
THREES = replace(LARGE, group_size=3).exchange(9, 3)


def crowd(names="abcdefghi", mergers="ghi"):
    rounds = Rounds(Length(100, sync_every=10))
    for name in names:
        rounds.arrive(name)
    tasks = {name: rounds.deal(name, name, LARGE, 0, 0) for name in names}
    return Grouping(rounds, dict.fromkeys(mergers, 16), set(names)), tasks


def test_groups_and_two_bits_are_only_for_crowds_that_need_them():
    def plan(traffic, volunteers, seeders):
        exchange = traffic.exchange(volunteers, seeders)
        return exchange.group_size > 1, exchange.down_bits

    assert [plan(LARGE, 200, 40), plan(LARGE, 200, 0), plan(replace(LARGE, group_size=1), 200, 40)[0]] == [
        (True, 2),
        (False, 2),
        False,
    ]
    assert [plan(Traffic(30_000, 60_000), 200, 40), plan(Traffic(36 * 10**6, 70 * 10**6), 8, 2)] == [(False, 4)] * 2


def test_a_group_is_of_one_slice_and_the_rest_go_to_the_host():
    grouping, tasks = crowd()
    for name in "bdfh":
        tasks[name].slice = Slice(0, 1)
    grouping.able.remove("i")  # a released volunteer
    groups = {name: grouping.place(tasks[name], THREES, 0) for name in "abcdefgh"}
    assert ["".join(task.peer for task in groups[name].members) for name in "ab"] == ["ace", "bdf"]
    assert (groups["a"].merger != groups["b"].merger, groups["g"], groups["h"]) == (True, None, None)


def test_a_group_does_not_wait_long_for_members_or_for_their_uploads():
    grouping, tasks = crowd()
    group = grouping.place(tasks["a"], THREES, 0)
    grouping.place(tasks["b"], THREES, 100)
    group.reports["a"] = True
    assert [grouping.due(group, now) for now in (200, 600, 1000, 1101)] == [None, None, None, [tasks["a"]]]
    assert grouping.place(tasks["c"], THREES, 1101) is not group
    assert [grouping.is_overdue(group, 100 + times * THREES.up_s) for times in (3.9, 4.1)] == [False, True]


def test_after_two_failed_groups_an_update_goes_to_the_host_and_their_mergers_rest():
    grouping, tasks = crowd(mergers="efghi")
    grouping.rounds.ledger["e"].strikes = 1
    grouping.rounds.false_mergers.append("f")
    tried = []
    while group := grouping.place(tasks["a"], THREES, 0):
        tried.append(group.merger)
        grouping.end(group, succeeded=False)
    assert (tried, grouping.place(tasks["b"], THREES, 0).merger) == (["g", "h"], "i")


def test_members_that_cannot_reach_their_merger_get_another_and_it_rests():
    grouping, tasks = crowd(mergers="ai")
    closed = grouping.place(tasks["a"], THREES, 0)
    assert (closed.merger, grouping.place(tasks["b"], THREES, 0)) == ("a", closed)
    closed.reports |= {"a": True, "b": False}
    assert grouping.place(tasks["b"], THREES, 1).merger == "i"
    grouping.end(closed, succeeded=True)  # with its own update alone
    assert [(group := grouping.place(tasks[name], THREES, 2)) and group.merger for name in "cde"] == ["i", "i", None]


def test_a_timed_round_gives_a_fast_volunteer_more_steps_within_a_limit():
    rounds = Rounds(Length(10**6))
    for number, step_s in enumerate([1, 25, 30, 30, 40, 40, 40]):
        rounds.arrive(str(number), step_s)
    tasks = [rounds.deal(name, name, LARGE, 0, 0) for name in "0124"]
    steps = rounds.planned[0].steps
    assert [rounds.round_of(task).steps / steps for task in tasks] == pytest.approx([1.5, 1.2, 1, 1], abs=0.01)


@pytest.mark.parametrize("vanishes", [False, True])
def test_groups_spare_the_host_and_a_merger_that_vanishes_loses_only_its_own_update(vanishes):
    machines = [Machine(str(number), 60, seeds=number < 4) for number in range(12)]
    traffic = replace(LARGE, merge_s=60, group_size=4)
    simulation = Simulation(Rounds(Length(400, sync_every=200)), traffic, machines, 60, costs=Costs(room=4))
    simulation.run(200 * 60 + 600)
    if vanishes:
        simulation.replace(machines[0], "newcomer")
    simulation.run(1e6)
    totals = simulation.totals
    assert (simulation.rounds.ended, totals["failed_groups"]) == (True, int(vanishes))
    assert totals["updates"] >= 24 - 2 * int(vanishes)
    assert totals["volunteers_sent"] + totals["mergers_sent"] < 0.7 * totals["updates"] * traffic.up_bytes
