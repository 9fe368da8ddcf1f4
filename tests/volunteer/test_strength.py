"""The share that a volunteer takes, and what it is told that this costs."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.errors import UsageError
from potluck.planner.cost import Cost
from potluck.training.options import Options
from potluck.units import GIB, parse_share
from potluck.volunteer.messages import Brief
from potluck.volunteer.slices import Slice
from potluck.volunteer.worker.costs import Costs
from potluck.volunteer.worker.strength import Share, check_share, fit_disk, fit_memory, fit_uplink, most_values

SMOL = (49152 * 576 + 576, *[3_540_096] * 30)
LARGE = (262_148_096, *[202_383_360] * 32)  # Llama 2's 7B


def brief_of(units, method="full"):
    total = sum(units)
    sizes = dict.fromkeys(("longest", "batch_size", "step_tokens", "steps", "warmup_steps"), 8)
    costs = {"download_bytes": 4 * total, "disk_bytes": 38 * total, "daily_up_bytes": GIB, "daily_down_bytes": 2 * GIB}
    return Brief(options=Options(method=method), lr=1.0, untied=(), layout="a", units=units, **sizes, **costs)


def costs_of(brief):
    files = [SimpleNamespace(size_bytes=2 * sum(brief.units))]
    return Costs(SimpleNamespace(name="model", files=files), brief, GIB, seeds=False)


@pytest.mark.parametrize(("free_gb", "parts"), [(300, 1), (200, 2), (75, 4), (1, 32)])
def test_a_small_disk_gets_the_largest_share_that_fits(free_gb, parts):
    brief = brief_of(LARGE)
    assert fit_disk(brief, Share(), costs_of(brief).disk_bytes, free_gb * 10**9).fraction == 1 / parts


def test_a_slow_uplink_gets_a_share_unless_the_update_is_small_or_the_round_is_long():
    large, mbit = brief_of(LARGE), 1e6 / 8
    assert [str(fit_uplink(large, Share(), rate * mbit)) for rate in (20, 10.1, 6, 3)] == ["1", "1", "1/2", "1/4"]
    assert fit_uplink(large, Share(), 3 * mbit, cycle_s=7200).is_whole
    assert fit_uplink(brief_of((10**6,) * 8), Share(), mbit).is_whole
    assert fit_uplink(large, Share(1, is_fixed=True), mbit).is_whole
    assert fit_uplink(brief_of((), "lora"), Share(), 1.0).is_whole


@pytest.mark.parametrize(("room_gb", "step_s", "parts"), [(2, 1, 1), (1, 1, 2), (1, 3600, 1), (0, 1, 4)])
def test_little_memory_gets_a_share_if_steps_are_quick_and_never_too_little_for_the_embedding(room_gb, step_s, parts):
    def plan_for(fraction):
        step = SimpleNamespace(resident_bytes=room_gb * 10**9, cost=Cost({"compute": step_s}))
        return SimpleNamespace(job=SimpleNamespace(state_bytes=12 * most_values(SMOL, fraction)), step=step)

    assert fit_memory(brief_of(SMOL), Share(), plan_for).fraction == 1 / parts


def test_the_costs_are_those_of_the_share():
    costs = costs_of(brief_of(SMOL))
    whole, quarter = (" ".join(costs.lines(share)) for share in (Share(), check_share(costs.brief, 0.25)))
    assert ("1 GiB up" in whole, "269 MiB up" in quarter, "1/4 of it, as --share says" in quarter) == (True,) * 3
    assert costs.disk_bytes(0.25) < 0.3 * costs.disk_bytes(1)


def test_a_share_that_cannot_be_dealt_is_refused_with_one_that_can():
    with pytest.raises(UsageError, match="--share is for full training"):
        check_share(brief_of((), "lora"), 0.5)
    with pytest.raises(UsageError, match="a model that can be cut into slices"):
        check_share(brief_of((5,)), 0.5)
    with pytest.raises(UsageError, match=r"--share 1/100 is less than any slice.* Give 2.2% or more"):
        check_share(brief_of(SMOL), 0.01)
    assert check_share(brief_of(SMOL), parse_share("2.2%")).is_fixed


def test_a_volunteer_takes_no_slice_that_it_did_not_ask_for():
    slices = [Slice(0, 2), Slice(0, 9), Slice(29, 32), Slice(-2, 1), Slice(3, 3), None]
    assert [Share(0.25).allows(SMOL, one) for one in slices] == [True, *[False] * 5]
    assert [Share().allows(SMOL, one) for one in (None, Slice(0, 2))] == [True, False]


def test_shares_are_read_as_people_write_them():
    assert {parse_share(text) for text in ("1/4", " 2 / 8", "0.25", ".25", "25%", "25 %")} == {0.25}
    assert {parse_share(text) for text in ("all", "ALL", "1", "100%", "1.0")} == {1}


@given(st.text("0123456789./% -ena", max_size=7))
def test_any_other_share_is_refused(text):
    try:
        assert 0 < parse_share(text) <= 1
    except UsageError as error:
        assert "Write it like 1/4" in str(error)
