"""A host for honest volunteers, in memory: the real vote, outer rule and codec, without `OuterStep`'s files."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from bench.crowd.setting import Setting
from bench.crowd.tiny_llama import POSITIONS
from potluck.updates.flat_params import Span
from potluck.volunteer.outer_rules import is_much_worse, slice_factor
from potluck.volunteer.update_filter import Account, UpdateStats, Verdict
from potluck.volunteer.vote import Vote
from potluck.volunteer.weighting import Weighting


class StackedHost:
    def __init__(self, setting: Setting) -> None:
        self._setting, self.base = setting, setting.model.initial(setting.seed)
        self._velocity, self._unsent, self._gradient = torch.zeros(3, len(self.base))
        self._loss = setting.model.loss(self.base, setting.probed, self._gradient)
        self._vote = Vote(setting.model.sizes, setting.timing.fragments)
        self.ledger: dict[str, Account] = defaultdict(Account)

    def close_round(self, round: int, updates: torch.Tensor, rounded: torch.Tensor) -> None:
        setting, model, cargo = self._setting, self._setting.model, self._setting.cargo(round)
        verdicts = self._judge(round, rounded)
        totals = cargo.named(self._sum(round, rounded, verdicts))
        dealt = zip(setting.slices, verdicts, strict=True)
        weighting = Weighting(model.sizes, [(ranges, one.weight, 0) for ranges, one in dealt])
        rule, due = setting.rule_for(round), setting.fragments.sizes(setting.fragment_of(round))
        sent = torch.zeros(len(cargo.columns))
        velocities, unsent, sending = model.named(self._velocity), model.named(self._unsent), cargo.named(sent)
        for name, size in cargo.sizes.items():
            [(_, cover)] = weighting.at(Span(name, 0, size))
            if cover and name in due:
                unsent[name] += rule.step(name, totals[name] / cover.weight, velocities[name], cover)
                sending[name].copy_(unsent[name])
            elif cover:
                unsent[name] += totals[name] * slice_factor(cover) / cover.weight
        [merged] = cargo.rounded(sent[None], setting.down_bits)
        self._unsent[cargo.columns] -= merged
        self._try(self.base.index_add(0, cargo.columns, merged))

    def _judge(self, round: int, updates: torch.Tensor) -> list[Verdict]:
        setting, cargo = self._setting, self._setting.cargo(round)
        norms, gradient = updates.norm(dim=1), self._gradient[cargo.columns]
        scores = -(updates @ gradient) / (norms * (cargo.masks @ gradient.square()).sqrt())
        steps = setting.steps_in(round)
        stats = [
            UpdateStats(str(n), steps * setting.batch * POSITIONS, steps, 0, norm, score, None, str(n), ranges)
            for n, (norm, score, ranges) in enumerate(zip(norms.tolist(), scores.tolist(), cargo.sent, strict=True))
            if not self.ledger[str(n)].dropped
        ]
        verdicts = self._vote.cast(stats, self.ledger, 0)
        for peer, verdict in verdicts.items():
            self.ledger[peer].note(verdict)
        return [verdicts.get(str(n), Verdict(refusal="dropped")) for n in range(setting.volunteers)]

    def _sum(self, round: int, updates: torch.Tensor, verdicts: Sequence[Verdict]) -> torch.Tensor:
        """A group's sum is rounded again, and then scaled as its audit would have it."""
        setting, factors = self._setting, torch.tensor([one.weight * one.clip for one in verdicts])
        if setting.group_size == 1:
            return factors @ updates
        true = torch.stack([factors[members] @ updates[members] for members in setting.groups(round)])
        sums = setting.cargo(round).rounded(true, setting.sum_bits)
        gains = true.square().sum(1) / (true * sums).sum(1)
        return gains.nan_to_num_() @ sums

    def _try(self, base: torch.Tensor) -> None:
        model, probed = self._setting.model, self._setting.probed
        is_undone = is_much_worse(model.loss(base, probed), self._loss)
        self._vote.end_round(is_undone)
        if is_undone:
            self._velocity.zero_()
            self._unsent.zero_()
        else:
            self.base, self._loss = base, model.loss(base, probed, self._gradient)
