"""All of a crowd's replicas as rows of one tensor, each doing what `Replica` and the inner loop do."""

from collections import deque
from functools import cache
from typing import Protocol

import torch

from bench.crowd.cargo import Cargo
from bench.crowd.setting import WARMUP, Setting
from potluck.training.options import Options, default_rate
from potluck.volunteer import inner_rules, pacing
from potluck.volunteer.replica import UP_BITS


class Host(Protocol):
    base: torch.Tensor

    def close_round(self, round: int, updates: torch.Tensor, rounded: torch.Tensor) -> None:
        """Move the base. The updates are (volunteers, columns), before and after the codec."""


def step_rates(setting: Setting) -> list[float]:
    """The learning rate of each step, as `potluck train --from-scratch --volunteers` sets it."""
    options = Options(from_scratch=True, optimizer="muon")
    peak, steps = pacing.RATE_FACTOR * default_rate(options, setting.model.width), setting.steps
    return [
        peak * inner_rules.rate_factor(options.lr_scheduler, step, int(WARMUP * steps), steps, setting.volunteers)
        for step in range(steps)
    ]


class Replicas:
    def __init__(self, setting: Setting, base: torch.Tensor) -> None:
        self._setting, self._rates = setting, step_rates(setting)
        self._states = torch.zeros(setting.volunteers, 3, len(base))
        self.weights = self._states[:, 0].copy_(base)
        self._anchors, self._unsent = self.weights.clone(), torch.zeros_like(self.weights)
        self._kept = inner_rules.kept_share(setting.volunteers)
        self.taken = 0

    def train_to(self, stop: int) -> None:
        setting, first = self._setting, self.taken
        if stop == first:
            return
        each_step = setting.volunteers * setting.batch
        examples = setting.corpus.draws(first * each_step, (stop - first) * each_step)
        dealt = examples.reshape(setting.volunteers, -1, examples.shape[1])
        momentum = inner_rules.muon_momentum(setting.step_at(setting.timing.fragments), setting.volunteers)
        for state, own, ranges in zip(self._states, dealt, setting.slices, strict=True):
            setting.model.train(state, own, self._rates[first:stop], first, ranges, momentum)
        self.taken = stop

    def send(self, cargo: Cargo) -> tuple[torch.Tensor, torch.Tensor]:
        columns = cargo.columns
        weights, anchors, unsent = (one.index_select(1, columns) for one in (self.weights, self._anchors, self._unsent))
        progress = (weights - anchors).mul_(cargo.masks)
        updates = progress.addcmul(unsent, cargo.masks)
        sent = cargo.rounded(updates, UP_BITS)
        self._unsent.index_copy_(1, columns, unsent.add_(progress).sub_(sent))
        self._anchors.index_copy_(1, columns, anchors.add_(progress).sub_(sent, alpha=1 - self._kept))
        self.weights.index_copy_(1, columns, weights.sub_(sent, alpha=1 - self._kept))
        return updates, sent

    def rebase(self, base: torch.Tensor, columns: torch.Tensor) -> None:
        anchors = base[columns].expand(len(self.weights), -1)
        self.weights.index_add_(1, columns, anchors - self._anchors.index_select(1, columns))
        self._anchors.index_copy_(1, columns, anchors)


def train_together(setting: Setting, host: Host) -> float:
    """The held-out loss of the last base. All volunteers are equally fast, none waits, and none is a cycle late."""
    replicas, timing = Replicas(setting, host.base), setting.timing
    assert timing.late < timing.fragments
    travelling: deque[tuple[int, torch.Tensor, torch.Tensor]] = deque()  # each base's arrival, itself and its changes
    places = cache(lambda fragment: setting.model.places(setting.fragments.sizes(fragment)))
    for round in range(timing.rounds):
        end = setting.step_at(round + 1)
        while travelling and travelling[0][0] <= end:
            arrival, base, changed = travelling.popleft()
            replicas.train_to(arrival)
            replicas.rebase(base, changed)
        replicas.train_to(end)
        host.close_round(round, *replicas.send(setting.cargo(round)))
        travelling.append((setting.step_at(round + 1 + timing.late), host.base, places(setting.fragment_of(round))))
    return setting.model.loss(host.base, setting.corpus.held_out)
