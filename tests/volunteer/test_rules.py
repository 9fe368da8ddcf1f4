"""The rules of the inner and the outer step, on numbers."""

import pytest
import torch

from potluck.training.optim import optimizers
from potluck.updates.flat_params import Span
from potluck.volunteer import inner_rules
from potluck.volunteer.outer_rules import DampedNesterov, momentum_share
from potluck.volunteer.weighting import Weighting

SIZES = {"a": 100, "b": 100, "experts": 200}


def step_of(updates, velocity=0.0, momentum=0.8):
    """The step of the parameter `a`, for a mean of 1. An update is its slice, weight and staleness."""
    [(_, cover)] = Weighting(SIZES, updates).at(Span("a", 0, 100))
    return float(DampedNesterov(momentum).step("a", torch.ones(1), torch.tensor([velocity]), cover))


def whole(count, late=0):
    return [(None, 1.0, late)] * count


def test_a_lone_volunteer_trains_as_one_machine_does():
    assert step_of(whole(1), velocity=5.0) == 1
    assert (inner_rules.kept_share(1), inner_rules.muon_momentum(15, 1)) == (1, optimizers.MUON_MOMENTUM)
    assert inner_rules.rate_factor("cosine", 70, 5, 100, 1) == optimizers.rate_factor("cosine", 70, 5, 100)


def test_more_and_fresher_updates_are_followed_further():
    steps = [step_of(updates, velocity=3.0) for updates in (whole(2), whole(200, late=1), whole(8), whole(200))]
    assert steps == sorted(set(steps))
    assert step_of([*whole(1), *[(None, 1e-6, 0)] * 50], velocity=3.0) == pytest.approx(1, abs=1e-3)


def test_a_velocity_that_the_mean_points_against_is_followed_less():
    forward, backward = (step_of(whole(8), velocity) - 1 for velocity in (1.25, -3.75))  # 2 and -2, with the mean
    assert -0.6 * forward < backward < 0


def test_slices_are_scaled_down_by_how_much_else_was_trained():
    first, second = {"a": range(100)}, {"b": range(100)}
    experts = [{"experts": range(150)}, {"experts": range(100, 200)}]
    steps = [step_of([(one, 1.0, 0) for one in own]) for own in ([first], [first, second], [first, second, *experts])]
    assert steps == pytest.approx([1, (1 / 2) ** (2 / 3), (1 / 4) ** (2 / 3)])


@pytest.mark.parametrize(
    ("rounds", "first", "last"), [(1, 0, 0), (3, 0, 0), (72, 0.667, 0.907), (100_000, 0.667, 0.95)]
)
def test_the_momentum_rises_to_a_peak_that_follows_the_runs_length(rounds, first, last):
    ends = [DampedNesterov.for_cycle(done, rounds, {}).momentum for done in (0, rounds - 1)]
    assert ends == pytest.approx([first, last], abs=0.005)


def test_vectors_and_a_runs_last_rounds_follow_the_mean_alone():
    [(_, cover)] = Weighting(SIZES, whole(64)).at(Span("a", 0, 100))
    shares = {"a": momentum_share(True, True), "b": momentum_share(False, True), "head": momentum_share(True, False)}

    def step(name, done):
        return float(DampedNesterov.for_cycle(done, 100, shares).step(name, torch.ones(1), torch.tensor([5.0]), cover))

    assert (step("b", 80), step("a", 99.75)) == pytest.approx((1, 1), abs=0.1)
    assert step("a", 80) > step("head", 80) > 3


def test_a_crowds_rate_falls_later_and_only_short_rounds_change_muon():
    alone, crowded = ([inner_rules.rate_factor("cosine", at, 5, 100, count) for at in (2, 70)] for count in (1, 8))
    assert crowded[0] == alone[0]
    assert alone[1] < crowded[1] < 1
    assert inner_rules.muon_momentum(1, 200) == pytest.approx(0.86, abs=0.01)
    assert inner_rules.muon_momentum(475, 200) == optimizers.MUON_MOMENTUM
