"""Merging updates of different slices, a few at a time, and in groups."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bowls import SIZES, TOTAL, Table, assert_near, places, write_slice
from potluck.updates.flat_params import FlatParams, Span
from potluck.updates.narrow_params import NarrowParams
from potluck.volunteer.outer_step import MOMENTUM, UNSENT
from potluck.volunteer.update_filter import MOST_STRIKES, UpdateStats

FIRST, SECOND = {"first": range(3000)}, {"second": range(3000)}
LOW, HIGH = {"experts": range(2000)}, {"experts": range(2000, 4000)}  # they share a block of codes


@pytest.fixture
def table(tmp_path):
    return Table(tmp_path)


def stats_of(table, entry):
    """What an audit would measure, as the bowl's gradient is its base."""
    own, gradient = (values[places(entry.ranges)] for values in (table.decoded[entry.peer], table.base()))
    score = -float(torch.cosine_similarity(own, gradient, 0))
    return UpdateStats(entry.peer, 100, 1, 0, float(own.norm()), score, id=entry.id, ranges=entry.ranges)


def of_score(table, score):
    return 0.014 * (math.sqrt(1 - score**2) * torch.randn(TOTAL) - score * table.base())


@pytest.mark.parametrize("at_once", [None, 1])
def test_each_value_is_the_mean_of_those_who_trained_it(table, at_once):
    cases = {"a": (None, 100), "b": (FIRST, 300), "c": (SECOND | LOW, 100), "d": (LOW, 200)}
    entries = [table.entry(peer, ranges=ranges, tokens=tokens) for peer, (ranges, tokens) in cases.items()]
    assert table.close(entries, at_once=at_once) == [""] * 4
    weights = torch.zeros(4, TOTAL)
    for own, (ranges, tokens) in zip(weights, cases.values(), strict=True):
        own[places(ranges)] = tokens
    expected = (weights * torch.stack([*table.decoded.values()])).sum(0) / weights.sum(0)
    for ranges in (FIRST, SECOND, LOW, HIGH):
        assert_near(table.moved()[places(ranges)], expected[places(ranges)])


def test_what_nobody_trained_stays_bit_for_bit_and_keeps_its_momentum(table):
    table.close([table.entry("a")], 0.8)
    before, velocity, idle = table.base(), table.decoded["a"], places(SECOND | HIGH)
    for _ in range(3):
        table.close([table.entry("a", ranges=FIRST | LOW)], 0.8)
        assert table.moved()[places(FIRST | LOW)].ne(0).float().mean() > 0.98
    assert torch.equal(table.base()[idle], before[idle])
    table.close([table.entry("a", ranges=SECOND | HIGH)], 0.8)
    assert_near(table.moved()[idle], (1.8 * table.decoded["a"] + 0.64 * velocity)[idle], 0.25)


def test_a_block_that_was_trained_in_part_is_sent_later_and_whole(table):
    start, edge = table.base(), slice(7936, 8000)
    table.close([table.entry("a", ranges=LOW)])
    table.close([table.entry("b")])
    assert_near((table.base() - start)[edge], sum(table.decoded.values())[edge], 0.15)


@pytest.mark.parametrize("sent", [None, SECOND, FIRST | LOW])
def test_an_update_for_another_slice_than_was_dealt_is_refused(table, sent):
    assert table.close([replace(table.entry("a", ranges=sent), ranges=FIRST)]) == ["malformed"]
    assert (table.ledger["a"].strikes, table.moved().any()) == (1, False)


def test_an_update_for_other_experts_of_the_same_size_is_found_out_by_its_score(table):
    entries = [table.entry(f"v{index}", ranges=HIGH) for index in range(5)]
    assert table.close([*entries, replace(table.entry("a", ranges=LOW), ranges=HIGH)]) == [""] * 5 + ["harmful"]


def test_an_update_that_was_damaged_on_its_way_is_refused(table):
    entry = table.entry("a")
    data = bytearray(entry.path.read_bytes())
    data[-1] ^= 1
    entry.path.write_bytes(data)
    assert table.close([entry]) == ["malformed"]


def test_a_slice_whose_updates_are_larger_or_score_less_is_not_held_to_the_others(table):
    entries = [table.entry(f"whole{number}") for number in range(5)]
    for number in range(3):
        entries.append(table.entry(f"large{number}", 3 * table.honest(), FIRST))
        entries.append(table.entry(f"weak{number}", 0.014 * torch.randn(TOTAL) + 0.2 * table.honest(), SECOND))
    entries.append(table.entry("small", ranges={"experts": range(256)}))
    assert table.close(entries) == [""] * 12
    assert min(verdict.clip for verdict in table.verdicts) > 0.85
    assert {verdict.weight for verdict in table.verdicts} == {100}


@pytest.mark.parametrize(("factor", "refusal"), [(-1, "harmful"), (100, "huge")])
@pytest.mark.parametrize("hostile", [1, 3])
def test_hostile_volunteers_are_refused_where_they_have_a_slice_to_themselves(table, factor, refusal, hostile):
    entries = [table.entry(f"bad{number}", factor * table.honest(), FIRST) for number in range(hostile)]
    entries += [table.entry(f"good{number}", ranges=(SECOND, LOW)[number % 2]) for number in range(9)]
    assert table.close(entries) == [refusal] * hostile + [""] * 9
    assert not table.moved()[places(FIRST)].any()


def test_a_part_of_anothers_update_is_a_copy_and_a_neighbouring_slice_is_not(table):
    values = table.honest()
    entries = [
        table.entry("a", values, FIRST | SECOND),
        table.entry("b", values, SECOND),
        table.entry("c", values, LOW),
    ]
    assert table.close(entries) == ["", "copied", ""]


ATTACKS = {
    "reversed": lambda honest: -honest,
    "noise": lambda honest: 0.014 * torch.randn(TOTAL),
    "huge": lambda honest: 100 * honest,
}


@pytest.mark.parametrize(
    "attack", ["reversed", *(pytest.param(one, marks=pytest.mark.sweep) for one in ("noise", "huge"))]
)
def test_a_hostile_quarter_that_always_comes_first_is_kept_out_and_dropped(table, attack):
    for number in range(5):
        entries = [table.entry(f"bad{index}", ATTACKS[attack](table.honest())) for index in range(4)]
        entries += [table.entry(f"good{index}") for index in range(12)]
        refusals = table.close(entries, at_once=4)
        weights = [verdict.weight for verdict in table.verdicts]
        assert sum(weights[:4]) <= (0 if number else sum(weights) / 20)
        assert not any(refusals[4 if number else 8 :])
    assert {peer for peer, own in table.ledger.items() if own.strikes} == {f"bad{index}" for index in range(4)}
    assert table.ledger["bad0"].dropped


@pytest.mark.parametrize(
    ("attack", "before"),
    [
        ("huge", "nothing"),
        ("noise", "a restart"),
        ("noise", "a round of one"),
        ("huge", "a restart among them"),
    ],
)
def test_a_sum_that_hostile_volunteers_began_with_few_to_judge_them_is_thrown_away(table, attack, before):
    names = [f"v{index}" for index in range(16)]
    if before in ("a restart", "a round of one"):
        table.close([table.entry(name) for name in (names if before == "a restart" else ["lone"])])
    if before == "a restart":
        table.restart()
    entries = [table.entry(name, ATTACKS[attack](table.honest())) for name in names[:4]]
    entries += [table.entry(name) for name in names[4:]]
    if before == "a restart among them":
        table.outer_step.fold(entries[:4], table.ledger, 16)
        table.restart()
    refusals = table.close(entries, at_once=4)
    assert set(refusals[:4]) == {"huge" if attack == "huge" else "harmful"}
    assert set(refusals[4:8]) <= {"", "spoiled"} and not any(refusals[8:])
    used = [table.decoded[name] for name, refusal in zip(names, refusals, strict=True) if not refusal]
    assert_near(table.moved(), sum(used) / len(used), 0.2)  # with the error of the round before
    assert [table.ledger[name].strikes for name in names] == [1] * 4 + [0] * 12


def test_one_poor_update_that_got_into_a_large_sum_does_not_cost_the_rest(table):
    """It passes among weak ones. The strong ones that come last raise the bar."""
    scales = [0.18] + [0.5] * 11 + [1] * 24
    entries = [table.entry(f"v{index}", of_score(table, 0.7 * scale)) for index, scale in enumerate(scales)]
    table.outer_step.fold(entries[:12], table.ledger, 36)
    assert (table.close(entries), table.ledger["v0"].strikes) == ([""] * 36, 1)


def test_a_group_of_hostile_volunteers_that_was_weighed_first_is_refused(table):
    members = [table.entry(f"m{index}", (100 if index < 3 else 1) * table.honest()) for index in range(4)]
    verdicts = table.outer_step.weigh([stats_of(table, one) for one in members], table.ledger, 12)
    assert all(verdict.weight for verdict in verdicts)
    write_slice(table.folder / "sum", sum(table.decoded.values()) / 4, bits=4)
    members = [replace(one, path=table.folder / "sum", verdict=own) for one, own in zip(members, verdicts, strict=True)]
    table.restart()
    refusals = table.close([*members, *(table.entry(f"v{index}") for index in range(8))])
    assert refusals == ["huge"] * 3 + ["spoiled"] + [""] * 8
    assert_near(table.moved(), sum(table.decoded[f"v{index}"] for index in range(8)) / 8)


def test_a_volunteer_that_is_removed_adds_no_more_and_stays_out(table):
    entries = [table.entry(name) for name in "abcd"]
    table.outer_step.fold(entries[:3], table.ledger, 4)
    table.ledger["a"].strikes = table.ledger["d"].strikes = MOST_STRIKES
    assert (table.close(entries), table.ledger["a"].dropped) == (["", "", "", "dropped"], True)


def test_a_sum_of_first_updates_that_are_just_short_of_huge_is_thrown_away(table):
    entries = [table.entry(f"v{index}", (8 if index < 4 else 1) * table.honest()) for index in range(12)]
    assert table.close(entries, at_once=4)[:4] == ["spoiled"] * 4
    assert table.moved().norm() < table.decoded["v11"].norm()


def test_trusted_volunteers_that_turn_hostile_count_little_and_get_a_strike(table):
    table.close([table.entry(f"v{index}") for index in range(12)])
    entries = [table.entry(f"v{index}", -table.honest() if index < 3 else None) for index in range(12)]
    table.close(entries, at_once=3)
    assert [verdict.weight for verdict in table.verdicts] == [10] * 3 + [100] * 9
    assert [own.strikes for own in table.ledger.values()] == [1] * 3 + [0] * 9


def test_a_round_in_which_all_score_less_costs_nobody_a_strike(table):
    table.close([table.entry(f"v{index}") for index in range(12)])
    weak = [0.014 * torch.randn(TOTAL) + 0.1 * table.honest() for _ in range(12)]
    assert table.close([table.entry(f"v{index}", one) for index, one in enumerate(weak)], at_once=3) == [""] * 12
    assert not any(own.strikes for own in table.ledger.values())


@pytest.mark.parametrize("at_once", [None, 5])
def test_a_groups_mean_counts_as_its_members_would(table, at_once):
    members = [table.entry(f"m{index}", -table.honest() if index == 3 else None, FIRST) for index in range(4)]
    stats = [stats_of(table, one) for one in members]
    verdicts = table.outer_step.weigh(stats, table.ledger, 6)
    assert (table.outer_step.weigh(stats, table.ledger, 6), table.ledger["m3"].strikes) == (verdicts, 0)
    mean = sum(table.decoded[f"m{index}"] for index in range(3)) / 3
    mean = 2 * write_slice(table.folder / "sum", mean / 2, FIRST, "any", bits=4)
    members = [
        replace(one, path=table.folder / "sum", verdict=verdict, gain=2.0)
        for one, verdict in zip(members, verdicts, strict=True)
    ]
    assert table.close([*members, table.entry("a"), table.entry("b")], at_once=at_once)[2:] == ["", "harmful", "", ""]
    assert_near(table.moved()[:3000], ((3 * mean + table.decoded["a"] + table.decoded["b"]) / 5)[:3000])
    assert [(own.tokens, own.strikes) for own in table.ledger.values()][2:4] == [(100, 0), (0, 1)]


def test_the_momentum_and_error_of_the_first_release_are_taken_up(table):
    stored = {"momentum.bin": table.honest(), "unsent.bin": table.honest()}
    for name, values in stored.items():
        with FlatParams(table.folder / "0" / name, SIZES, new=True) as flat:
            flat.write_bytes(0, values)
    table.close([])
    table.close([table.entry("a")], 0.5)
    assert_near(table.moved(), 1.5 * table.decoded["a"] + 0.25 * stored["momentum.bin"] + stored["unsent.bin"])
    assert {path.name for path in (table.folder / "2").iterdir()} & {*stored, MOMENTUM, UNSENT} == {MOMENTUM, UNSENT}


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 699), max_size=5), st.sampled_from([(".i8", 2**-5), (".i16", 2**-13)]))
def test_a_narrow_file_may_be_written_in_any_pieces(tmp_path_factory, cuts, kind):
    values, edges = torch.randn(700, generator=torch.Generator().manual_seed(0)), sorted({0, 700, *cuts})
    with NarrowParams(tmp_path_factory.mktemp("narrow") / f"file{kind[0]}", {"a": 5, "b": 700, "c": 9}, True) as file:
        for start, stop in itertools.pairwise(edges):
            file.write(Span("b", start, stop - start), values[start:stop])
        assert (file.read(Span("b", 3, 697)) - values[3:]).abs().max() < kind[1] * values.abs().max()
        assert not (file.read(Span("a", 0, 5)).any() or file.read(Span("c", 0, 9)).any())
