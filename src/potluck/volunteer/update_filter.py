"""Robust aggregation: which untrusted updates are refused, and how the rest are weighted and clipped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high, median_low

import torch

MOST_LATE = 2  # rounds
_LATE_WEIGHT, _UNPROVEN_WEIGHT = 0.5, 0.1
_HUGE = 10.0  # times the usual norm
_COPIED = 0.99  # cosine
_POOR, _GOOD, _DEVIATIONS = 0.25, 0.5, 4.0  # shares of the usual score; and how far from the others a poor one lies
MOST_STRIKES = 5


@dataclass
class Account:
    """A volunteer's line in the ledger."""

    tokens: int = 0  # accepted
    updates: int = 0
    refused: int = 0
    strikes: int = 0  # one more for each harmful update, and one fewer for each good one
    proven: bool = False

    @property
    def dropped(self) -> bool:
        return self.strikes >= MOST_STRIKES


@dataclass(frozen=True)
class UpdateStats:
    """The host's measurements of an update. A malformed one has an infinite norm."""

    peer: str
    tokens: int
    steps: int
    late: int
    norm: float
    score: float  # its cosine with the negative gradient of the held-out loss
    sketch: torch.Tensor  # a few of its values, from secret places, scaled to length 1

    @property
    def step_norm(self) -> float:
        """Its norm, made comparable between updates of more and fewer steps."""
        return self.norm / math.sqrt(self.steps)


@dataclass(frozen=True)
class Verdict:
    weight: float = 0.0
    clip: float = 1.0
    refusal: str = ""


def filter_updates(
    stats: Sequence[UpdateStats], earlier: Sequence[UpdateStats], ledger: Mapping[str, Account]
) -> list[Verdict]:
    """Weigh a round's updates, in order of arrival, and update the ledger. `earlier` were accepted last round."""
    refusals: dict[int, str] = {}
    for index, update in enumerate(stats):
        others = [one for at, one in enumerate(stats[:index]) if at not in refusals]
        if not 0 < update.norm < math.inf:
            refusals[index] = "malformed" if update.norm else "empty"
        elif update.late > MOST_LATE:
            refusals[index] = "late"
        elif _is_copy(update, [*earlier, *others]):
            refusals[index] = "copied"
    left = {index: update for index, update in enumerate(stats) if index not in refusals}
    step_norms = [one.step_norm for one in left.values()]
    if len(left) < 3:
        step_norms += [one.step_norm for one in earlier]
    usual_norm = median_low(step_norms) if len(step_norms) > 2 else max(step_norms, default=0.0)
    refusals |= {index: "huge" for index, update in left.items() if update.step_norm > _HUGE * usual_norm}
    poor, good = _bounds([update.score for index, update in left.items() if index not in refusals])
    refusals |= {index: "harmful" for index, update in left.items() if index not in refusals and update.score < poor}
    kept = [update.step_norm for index, update in left.items() if index not in refusals]
    usual_norm = median(kept) if len(kept) > 2 else 2 * usual_norm  # one or two cannot outvote a real change in norm

    verdicts = []
    for index, update in enumerate(stats):
        account = ledger[update.peer]
        if refusal := refusals.get(index, ""):
            account.refused += 1
            outvoted = refusal in ("huge", "harmful") and len(left) > 2  # of two that disagree, either may be right
            if refusal == "malformed" or outvoted:
                account.strikes += 1
            verdicts.append(Verdict(refusal=refusal))
            continue
        if update.score > good:
            account.proven = True
            account.strikes = max(0, account.strikes - 1)
        trust = 1.0 if account.proven and not account.strikes else _UNPROVEN_WEIGHT
        weight = update.tokens * trust * _LATE_WEIGHT**update.late
        verdicts.append(Verdict(weight, clip=min(1.0, usual_norm / update.step_norm)))
    return verdicts


def _is_copy(update: UpdateStats, others: Sequence[UpdateStats]) -> bool:
    sketches = [one.sketch for one in others if one.peer != update.peer]
    return bool(sketches) and float((torch.stack(sketches) @ update.sketch).max()) > _COPIED


def _bounds(scores: Sequence[float]) -> tuple[float, float]:
    """The scores below which an update is harmful and above which it is good. Noisy scores say neither."""
    usual = median_high(scores or [0.0])
    if usual <= 0:
        return -math.inf, math.inf
    if len(scores) < 3:
        return -usual / 2, _GOOD * usual
    spread = median(abs(score - usual) for score in scores)
    return min(_POOR * usual, usual - _DEVIATIONS * spread), _GOOD * usual
