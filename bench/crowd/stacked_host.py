"""A host for honest volunteers, in memory: the real filter, outer rule and codec, without `OuterStep`'s files."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from bench.crowd.setting import Setting
from bench.crowd.tiny_llama import POSITIONS
from potluck.updates.flat_params import Span
from potluck.volunteer.outer_rules import DampedNesterov, is_much_worse
from potluck.volunteer.update_filter import Account, UpdateStats, Verdict
from potluck.volunteer.vote import Vote
from potluck.volunteer.weighting import Weighting


class StackedHost:
    def __init__(self, setting: Setting) -> None:
        self._setting, self.base = setting, setting.model.initial(setting.seed)
        self._velocity, self._unsent, self._gradient = torch.zeros(3, len(self.base))
        self._loss = setting.model.loss(self.base, setting.probed, self._gradient)
        self._vote = Vote(setting.model.sizes)
        self.ledger: dict[str, Account] = defaultdict(Account)

    def close_round(self, round: int, updates: torch.Tensor, rounded: torch.Tensor, late: int) -> None:
        setting, model = self._setting, self._setting.model
        verdicts = self._judge(rounded, late)
        total = self._sum(round, rounded, verdicts)
        dealt = zip(setting.slices, verdicts, strict=True)
        weighting = Weighting(model.sizes, [(ranges, one.weight, late) for ranges, one in dealt])
        rule, sent = DampedNesterov.for_round(round, setting.rounds), torch.zeros_like(total)
        totals, velocities, unsent, sending = map(model.named, (total, self._velocity, self._unsent, sent))
        for name, size in model.sizes.items():
            [(_, cover)] = weighting.at(Span(name, 0, size))
            if cover:
                unsent[name] += rule.step(totals[name] / cover.weight, velocities[name], cover)
                sending[name].copy_(unsent[name])
        [merged] = setting.rounded(sent[None], setting.down_bits)
        self._unsent -= merged
        self._try(self.base + merged)

    def _judge(self, updates: torch.Tensor, late: int) -> list[Verdict]:
        setting = self._setting
        norms = updates.norm(dim=1)
        scores = -(updates @ self._gradient) / (norms * (setting.masks @ self._gradient.square()).sqrt())
        work = setting.sync_every * setting.batch * POSITIONS, setting.sync_every
        stats = [
            UpdateStats(str(n), *work, late, norm, score, id=str(n), ranges=setting.slices[n])
            for n, (norm, score) in enumerate(zip(norms.tolist(), scores.tolist(), strict=True))
            if not self.ledger[str(n)].dropped
        ]
        judged = self._vote.weigh(stats, self.ledger)
        for one, verdict in zip(stats, judged, strict=True):
            self.ledger[one.peer].note(verdict)
        verdicts = {one.peer: verdict for one, verdict in zip(stats, judged, strict=True)}
        return [verdicts.get(str(n), Verdict(refusal="dropped")) for n in range(setting.volunteers)]

    def _sum(self, round: int, updates: torch.Tensor, verdicts: Sequence[Verdict]) -> torch.Tensor:
        """A group's sum is rounded again, and then scaled as its audit would have it."""
        setting, factors = self._setting, torch.tensor([one.weight * one.clip for one in verdicts])
        if setting.group_size == 1:
            return factors @ updates
        true = torch.stack([factors[members] @ updates[members] for members in setting.groups(round)])
        sums = setting.rounded(true, setting.sum_bits)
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
