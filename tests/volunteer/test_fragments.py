"""Rounds that carry a fragment of the model: the cut, the schedule, the outer step, and real runs."""

import contextlib
import functools
import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from bench.simulator import Machine, Simulation
from bowls import SIZES, WHOLE, Bowl, Table, assert_near, places
from chargers import Charger, assert_rests, watchful
from potluck.updates.flat_params import Span
from potluck.updates.update_file import Header, UpdateFile
from potluck.volunteer import pacing
from potluck.volunteer.fragments import Fragments
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.messages import Blob, Generation, Way
from potluck.volunteer.outer_step import BASE, MERGED
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.replica import Replica
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Length
from potluck.volunteer.update_filter import Account, UpdateStats
from potluck.volunteer.vote import Vote
from processes import Command, until
from volunteer_runs import Run, eager

TRAFFIC = Traffic(1000, 2000, fragments=4)
FIRST, SECOND = ({name: WHOLE[name]} for name in ("first", "second"))
LOW = {"experts": range(2048)}


def llama(layers):
    layer = {"q": 16, "k": 4, "v": 4, "o": 16, "gate": 56, "up": 56, "down": 56, "norm": 1}
    sizes = {f"model.layers.{n}.{name}": size for n in range(layers) for name, size in layer.items()}
    return {"model.embed": 120, **sizes, "model.norm": 1, "lm_head": 120}


def test_the_cut_is_part_of_the_protocol():
    cut = Fragments(llama(2), 4)
    assert [" ".join(cut.sizes(number)).replace("model.", "").replace("layers.", "") for number in range(4)] == [
        "embed 0.down 1.q 1.k 1.v 1.o 1.norm",
        "0.q 0.k 0.v 0.o 0.norm 1.down lm_head",
        "0.up 1.up norm",
        "0.gate 1.gate",
    ]


def test_a_deep_models_fragments_are_even_and_have_a_part_of_every_layer():
    cut = Fragments(sizes := llama(32), 4)
    for number in range(4):
        assert sum(cut.sizes(number).values()) == pytest.approx(sum(sizes.values()) / 4, rel=0.02)
        assert len({name.split(".")[2] for name in cut.sizes(number) if "layers" in name}) == 32


@settings(max_examples=40)
@given(
    st.dictionaries(st.from_regex(r"[ab]\.[0-2]\.[a-d]|[x-z]", fullmatch=True), st.integers(1, 99), min_size=1),
    st.integers(1, 8),
)
def test_a_cycle_sends_each_tensor_once_and_no_update_is_empty(sizes, count):
    cut = Fragments(sizes, count)
    assert sorted(name for number in range(count) for name in cut.sizes(number)) == sorted(sizes)
    trained = {name: range(size // 2, size) for name, size in list(sizes.items())[::2]}
    sent = [cut.sent(trained, number) for number in range(count)]
    assert all(sent)
    assert {name: values for one in sent for name, values in one.items()} == trained


def dealt_in_turn(rounds, share=None):
    """The tasks of a lone volunteer."""
    while not rounds.ended:
        rounds.arrive("a", 1.0, share)
        task = rounds.deal("a", str(rounds.version), TRAFFIC, 0, rounds.version)
        rounds.deliver(task, len(task.batches), rounds.version, 0, rounds.version)
        rounds.close(rounds.due(rounds.version), [True])
        yield task


@pytest.mark.parametrize(("shared", "last"), [(False, [1, None]), (True, [None, None])])
def test_fragments_take_turns_and_a_run_ends_with_the_whole_model(shared, last):
    tasks = dealt_in_turn(Rounds(Length(14, shared, 2, fragments=4)))
    assert [task.fragment for task in tasks] == [0, 1, 2, 3, 0, *last]


def test_a_round_in_which_newcomers_use_up_the_data_carries_the_whole_model():
    rounds, fragments = Rounds(Length(16, True, 2, fragments=4)), []
    for name in "abcdefgh":
        rounds.arrive(name)
        fragments.append(rounds.deal(name, name, TRAFFIC, 0, 0).fragment)
    assert (fragments[0], fragments[3:], rounds.planned[0].fragment) == (0, [None] * 5, None)


def test_a_volunteer_sends_all_of_its_slice_before_it_gets_another():
    rounds = Rounds(Length(12, sync_every=1, fragments=4))
    rounds.units = (1, 1)
    tasks = list(dealt_in_turn(rounds, 0.5))
    changes = [task for task, following in itertools.pairwise(tasks) if task.slice != following.slice]
    assert len(changes) >= 4
    assert {task.fragment for task in changes} == {None}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_volunteer_whose_share_falls_gets_a_smaller_slice_at_once(tmp_path, restarts):
    rounds = Rounds(Length(12, sync_every=1, fragments=4))
    rounds.units = (1, 1, 1, 1)
    next(dealt_in_turn(rounds, 0.5))
    if restarts:
        HostState(rounds, []).write(tmp_path)
        rounds = HostState.read(tmp_path).rounds
        rounds.units = (1, 1, 1, 1)
    first, stop = next(dealt_in_turn(rounds, 0.25)).slice
    assert stop - first == 1


def test_fragments_bring_results_sooner_and_cost_no_training():
    figures = {}
    for count in (1, 4):
        traffic = Traffic(2 * 10**9 // count, 4 * 10**9 // count, 25e6, 1200 / count, fragments=count)
        machines = [Machine(str(number), 30 + number) for number in range(8)]
        simulation = Simulation(Rounds(Length(10**6, fragments=count)), traffic, machines, 30)
        simulation.run(40_000)
        totals = simulation.totals
        figures[count] = totals["result_wait_s"] / totals["results"], totals["steps"]
    assert figures[4][0] < 0.4 * figures[1][0]
    assert figures[4][1] > 0.98 * figures[1][1]


def test_nobody_waits_for_a_result_that_is_of_other_fragments():
    assert [pacing.steps_ahead(1.0, 0.1, 10, count) for count in (1, 4)] == [2, 20]


def test_only_a_model_that_takes_long_to_send_is_cut():
    assert [pacing.fragments_for(size) for size in (36 * 10**6, 450 * 10**6)] == [1, 4]


def test_a_newcomer_starts_from_a_snapshot_that_lasts_for_eight_cycles():
    blob = Blob(name="ab", size_bytes=1)
    generations = [Generation(version=version, base=blob, merged=blob) for version in range(20, 64)]
    way = HostState(Rounds(Length(9, fragments=4)), generations).way(())
    assert [one.version for one in Way(generations=way).generations] == list(range(32, 64))


def fragment_entry(table, peer, fragment):
    return replace(table.entry(peer, ranges=fragment), ranges=None, fragment=fragment)


def test_what_comes_out_of_turn_counts_as_one_volunteers_and_waits_for_its_turn(tmp_path):
    table = Table(tmp_path)
    entries = [*(fragment_entry(table, peer, FIRST) for peer in "abc"), table.entry("leaver")]
    assert table.close(entries, fragment=FIRST) == [""] * 4
    with UpdateFile(tmp_path / "1" / MERGED) as merged:
        assert list(merged.tensors) == ["first"]
    assert_near(table.moved(), (sum(table.decoded.values()) / 4).index_fill_(0, places(WHOLE)[3000:], 0))
    left = table.decoded.pop("leaver")[places(SECOND)] / 4
    table.close([fragment_entry(table, peer, SECOND) for peer in "abc"], fragment=SECOND)
    assert_near(table.moved()[places(SECOND)], sum(table.decoded.values())[places(SECOND)] / 3 + left)


def test_a_slice_that_all_its_volunteers_send_whole_does_not_wait_for_turns_that_may_find_nobody_on_it(tmp_path):
    table = Table(tmp_path)
    stayer = replace(table.entry("b", ranges=LOW), ranges=LOW, fragment=LOW)
    assert table.close([table.entry("a", ranges=FIRST | SECOND), stayer], fragment=FIRST | LOW) == ["", ""]
    assert_near(table.moved(), sum(table.decoded.values()))


def test_an_update_of_another_fragment_is_refused(tmp_path):
    table = Table(tmp_path)
    entries = [fragment_entry(table, "a", FIRST), replace(fragment_entry(table, "b", SECOND), fragment=FIRST)]
    assert table.close(entries, fragment=FIRST) == ["", "malformed"]


def test_the_first_to_arrive_are_judged_by_the_last_cycles_updates_of_their_fragment():
    vote, ledger = Vote(SIZES, fragments=2), {peer: Account() for peer in "abcd"}

    def updates(peers, norm, ranges):
        return [UpdateStats(peer, 1, 1, 0, norm, 0.5, id=peer, ranges=ranges) for peer in peers]

    for norm, ranges in ((1, FIRST), (3, SECOND)):
        vote.weigh(updates("abcd", norm, ranges), ledger)
        vote.end_round(is_undone=False)
    assert [one.refusal for one in vote.weigh(updates("a", 12, FIRST), ledger, expected=4)] == ["huge"]


def test_a_replica_sends_and_rebases_one_fragment_and_leaves_the_others_alone(tmp_path):
    table, replica = Table(tmp_path), Replica(tmp_path, bowl := Bowl())
    replica.rebase(tmp_path / "0" / BASE)
    bowl.values += (progress := table.honest())
    replica.has_progress = True
    sent = {}
    for name in ("first", "second"):
        replica.send(tmp_path / name, Header("base", {"a": 1}), {name: SIZES[name]})
        replica.keep(tmp_path / name, 0.5)
        with UpdateFile(tmp_path / name) as update:
            sent[name] = update.read(Span(name, 0, SIZES[name]))
    replica.rebase(tmp_path / "0" / BASE, lacks_sent=True, only=FIRST)
    expected = torch.cat([0 * sent["first"], progress[3000:6000] - sent["second"] / 2, progress[6000:]])
    torch.testing.assert_close(bowl.values, table.base() + expected)
    replica.rebase(tmp_path / "0" / BASE)
    torch.testing.assert_close(bowl.values[6000:], (table.base() + progress)[6000:])
    replica.close()


def change_in(run, first):
    last = load_file(run.out / "model.safetensors")
    return torch.cat([(last[name] - first[name]).flatten() for name in first])


def test_a_lone_volunteer_learns_the_same_in_fragments(tiny, tmp_path):
    changes = []
    for count, steps in ((1, 8), (4, 2)):
        (folder := tmp_path / str(count)).mkdir()
        options = ["--method", "full", "--lr", 0.001, "--steps", 24, "--sync-every", steps, "--fragments", count]
        with contextlib.closing(Run(folder, tiny("llama"), *options)) as run:
            run.start_host()
            first = load_file(run.out / "latest" / "model.safetensors")
            result = run.finish(run.join("a"))
        changes.append((change_in(run, first), result["bytes_up"]))
    (whole, whole_bytes), (streamed, streamed_bytes) = changes
    assert (streamed - whole).norm() < 0.25 * whole.norm()
    assert streamed_bytes < 0.4 * whole_bytes


def pausing(path):
    """After its second update it asks for no task, until its shift is over."""
    from potluck.volunteer.worker.inner_loop import InnerLoop

    ask = InnerLoop._ask

    def paused(self):
        if self._sent_round == 1:
            path.touch()
            until(lambda: self.shift.is_over, 600)
        return ask(self)

    InnerLoop._ask = paused
    eager(paged=False)
    watchful()


@pytest.mark.sweep
def test_one_whose_shift_ends_between_rounds_first_sends_its_other_fragments(tiny, tmp_path):
    charger, paused = Charger(tmp_path), tmp_path / "paused"
    options = ["--method", "full", "--lr", 0.001, "--steps", 99, "--sync-every", 3, "--fragments", 4]
    with contextlib.closing(Run(tmp_path, tiny("llama"), *options)) as run:
        run.start_host()
        run.gate.write_text("2")
        own = ["--dir", tmp_path / "a", "--threads", 1, "--device", "cpu", "--when-charging"]
        volunteer = Command("join", run.out, *own, env=charger.env, prepare=functools.partial(pausing, paused))
        run.started.append(volunteer)
        until(lambda: paused.exists() or not volunteer.running, 600)
        charger.plug(False)
        assert_rests(volunteer)
        (task,) = [one for one in run.host_state()["rounds"]["tasks"].values() if one["round"] == 2]
        assert (len(task["batches"]), task["fragment"]) == (1, None)
        run.reach(3)
        assert [(line["updates"], line["refused"]) for line in run.lines()] == [(1, {})] * 3


@pytest.mark.sweep
def test_slices_groups_a_newcomer_and_a_killed_host_go_together(tiny, tmp_path):
    options = ["--method", "full", "--lr", 0.002, "--steps", 60, "--sync-every", 3, "--fragments", 2]
    with contextlib.closing(Run(tmp_path, tiny("llama"), *options, "--group-size", 2, "--wait-for", 4)) as run:
        run.start_host()
        volunteers = [run.join("a", "--listen", "127.0.0.1:0"), run.join("b")]
        volunteers += [run.join(name, "--share", "1/2") for name in "cd"]
        run.reach(7)
        run.host.kill()
        run.start_host()
        volunteers.append(late := run.join("e"))
        until(lambda: "Ready." in late.err or not late.running, 300)
        run.finish(*volunteers)
    lines = run.lines()
    assert sum(line["groups"] for line in lines) >= 3
    assert {reason for line in lines for reason in line["refused"]} <= {"late", "harmful"}
    assert lines[-1]["held_out_loss"] < lines[0]["held_out_loss"] - 0.5


def test_rounds_grow_when_the_links_are_slower_than_planned():
    traffic = Traffic(10**9, 2 * 10**9, 25e6, 200).in_fragments(4)
    machines = [Machine(str(number), 5, up_rate=pacing.HOME_UP_RATE / 10) for number in range(8)]
    simulation = Simulation(Rounds(Length(10**6, fragments=4)), traffic, machines, 30)
    simulation.run(200_000)
    assert simulation.totals["accepted_s"] > 0.9 * simulation.totals["present_s"]


def test_scores_that_lie_close_by_chance_give_no_strike():
    vote, ledger = Vote(SIZES), {peer: Account() for peer in "abcde"}

    def verdicts(*scores):
        stats = [UpdateStats(peer, 1, 1, 0, 1.0, score, id=peer) for peer, score in zip(ledger, scores, strict=True)]
        found = vote.weigh(stats, ledger)
        vote.end_round(is_undone=False)
        return [one.refusal for one in found]

    assert verdicts(0.02, 0.06, 0.1, 0.14, 0.18) == [""] * 5
    assert verdicts(0.1, 0.101, 0.102, 0.01, -0.1) == ["", "", "", "", "harmful"]
