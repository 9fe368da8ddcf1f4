"""Cutting a model into slices, and dealing them."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.updates.flat_params import Span
from potluck.volunteer.dealing import LEEWAY, cover_of, deal_slices, slices_for
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.slices import Slice, overlap
from potluck.volunteer.tasks import Length

SMOL = [49152 * 576 + 576, *[3_540_096] * 30]  # SmolLM2-135M: its tied embedding, and its layers
EVEN = [10] * 8


class Crowd:
    """Volunteers that ask for the next round before the last has closed, as real ones do."""

    def __init__(self, shares, sizes=EVEN):
        self.rounds, self.shares = Rounds(Length(1000, sync_every=2)), dict(shares)
        self.rounds.units = sizes
        self.tasks = self.deal()

    def deal(self):
        for name, share in self.shares.items():
            self.rounds.arrive(name, 1.0, share)
        number = self.rounds.called
        return {name: self.rounds.deal(name, f"{name}{number}", Traffic(1, 1), 0, 0) for name in self.shares}

    def play(self, refused="", undone=False):
        """Close a round, and return the slices that it had."""
        rounds, tasks = self.rounds, self.tasks
        for task in tasks.values():
            rounds.deliver(task, 2, rounds.version, 0, 1)
        due = rounds.due(1)
        self.tasks = self.deal()
        rounds.close(due, [task.peer not in refused for task in due], undone)
        return {name: task.slice for name, task in tasks.items()}


@settings(max_examples=60)
@given(st.lists(st.integers(1, 1000), min_size=2, max_size=40), st.floats(0.001, 0.99))
def test_slices_keep_to_the_share_and_leave_out_only_units_that_are_too_large(sizes, share):
    slices, most = slices_for(sizes, share), LEEWAY * share * sum(sizes)
    assert all(0 < sum(sizes[first:stop]) <= most for first, stop in slices)
    assert cover_of(len(sizes), slices) == [1 if size <= most else 0 for size in sizes]


def test_four_quarters_cover_a_model_with_a_large_embedding():
    slices = deal_slices(SMOL, [0.25] * 4)
    assert cover_of(len(SMOL), slices) == [1] * len(SMOL)
    assert max(sum(SMOL[first:stop]) for first, stop in slices) < 0.27 * sum(SMOL)


def test_a_crowd_is_spread_evenly_by_its_seed_and_then_stays():
    shares = [1, *[0.25] * 16]
    whole, *slices = dealt = deal_slices(SMOL, shares, seed=1)
    assert (whole, set(Counter(slices).values())) == (None, {4})
    assert deal_slices(SMOL, shares, seed=1) == dealt != deal_slices(SMOL, shares, seed=2)
    assert deal_slices(SMOL, shares, dealt, seed=2) == dealt


@pytest.mark.parametrize("shares", [[0.25] * 4, [0.5, 0.25, 0.25], [0.25, 0.25, 0.5], [1, 0.25, 0.25], [0.5] * 5])
def test_volunteers_that_cover_the_model_settle_on_their_slices(shares):
    crowd = Crowd(zip("abcde", shares, strict=False))
    *_, before, last = (crowd.play() for _ in range(6))
    assert (before == last == crowd.play(), min(cover_of(8, last.values())) > 0) == (True, True)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_too_few_volunteers_take_the_slices_in_turn(count):
    crowd = Crowd(dict.fromkeys("abc"[:count], 0.25))
    history = [crowd.play() for _ in range(12)]
    turn = -(-4 // count)
    for first in range(len(history) - turn):
        assert len({one for dealt in history[first : first + turn] for one in dealt.values()}) == 4


def test_a_slice_that_nobody_trained_is_dealt_first():
    crowd = Crowd(dict.fromkeys("abcd", 0.25))
    crowd.play()
    lost = crowd.play(refused="d")["d"]
    crowd.play(refused="d")  # which was dealt before the refusal
    assert crowd.play()["a"] == lost


def test_a_slice_whose_round_was_undone_is_dealt_before_those_trained_since():
    crowd = Crowd({"a": 0.25})
    history = [crowd.play(undone=number == 4)["a"] for number in range(8)]
    assert history[4] in history[5:7]


def test_one_who_leaves_is_replaced_by_one_whose_slice_has_two():
    crowd = Crowd(dict.fromkeys("abcde", 0.25))
    before = crowd.play()
    gone = next(name for name in before if list(before.values()).count(before[name]) == 1)
    del crowd.shares[gone], crowd.tasks[gone]
    crowd.rounds.lose(gone)
    *_, after = (crowd.play() for _ in range(3))
    assert (len(set(after.values())), sum(after[name] != before[name] for name in after)) == (4, 1)


def test_slices_outlast_the_host(tmp_path):
    crowd = Crowd(dict.fromkeys("ab", 0.5))
    before = crowd.play()
    HostState(crowd.rounds, []).write(tmp_path)
    crowd.rounds = HostState.read(tmp_path).rounds
    crowd.rounds.units = EVEN
    crowd.tasks = {task.peer: task for task in crowd.rounds.tasks.values()}
    for name in "ab":
        crowd.rounds.arrive(name)
    assert [crowd.play(), crowd.play()] == [before] * 2
    assert all(isinstance(one, Slice) for one in crowd.play().values())


def test_a_span_meets_a_slice_where_their_ranges_do():
    ranges = {"experts": range(100, 300)}
    assert overlap(ranges, Span("experts", 0, 128)) == (slice(100, 128), Span("experts", 0, 28))
    assert overlap(ranges, Span("experts", 256, 128)) == (slice(0, 44), Span("experts", 156, 44))
    assert [overlap(ranges, span) for span in (Span("experts", 300, 9), Span("router", 0, 9))] == [None, None]
