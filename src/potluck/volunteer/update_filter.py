"""How much each stranger's update counts. These are pure functions of a few numbers about each."""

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
class Look:
    """What the host has found out about an update. One that is malformed has an infinite norm."""

    peer: str
    tokens: int
    steps: int
    late: int
    norm: float
    score: float  # the cosine between it and the way down the held-out loss
    sketch: torch.Tensor  # a few of its values, from secret places, scaled to length 1

    @property
    def pace(self) -> float:
        """Its norm, made comparable between updates of more and fewer steps."""
        return self.norm / math.sqrt(self.steps)


@dataclass(frozen=True)
class Verdict:
    weight: float = 0.0
    clip: float = 1.0
    refusal: str = ""


def judge(looks: Sequence[Look], earlier: Sequence[Look], ledger: Mapping[str, Account]) -> list[Verdict]:
    """For a round's updates in the order of their arrival, beside those accepted in the last. It changes the ledger."""
    refusals: dict[int, str] = {}
    for index, look in enumerate(looks):
        others = [one for at, one in enumerate(looks[:index]) if at not in refusals]
        if not 0 < look.norm < math.inf:
            refusals[index] = "malformed" if look.norm else "empty"
        elif look.late > MOST_LATE:
            refusals[index] = "late"
        elif _is_copy(look, [*earlier, *others]):
            refusals[index] = "copied"
    left = {index: look for index, look in enumerate(looks) if index not in refusals}
    paces = [one.pace for one in (*left.values(), *(earlier if len(left) < 3 else ()))]
    pace = median_low(paces) if len(paces) > 2 else max(paces, default=0.0)
    refusals |= {index: "huge" for index, look in left.items() if look.pace > _HUGE * pace}
    poor, good = _bounds([look.score for index, look in left.items() if index not in refusals])
    refusals |= {index: "harmful" for index, look in left.items() if index not in refusals and look.score < poor}
    kept = [look.pace for index, look in left.items() if index not in refusals]
    pace = median(kept) if len(kept) > 2 else 2 * pace  # one or two cannot outvote a change of pace

    verdicts = []
    for index, look in enumerate(looks):
        account = ledger[look.peer]
        if refusal := refusals.get(index, ""):
            account.refused += 1
            # Of two that disagree, either may be right.
            account.strikes += refusal == "malformed" or (refusal in ("huge", "harmful") and len(left) > 2)
            verdicts.append(Verdict(refusal=refusal))
            continue
        if look.score > good:
            account.proven, account.strikes = True, max(0, account.strikes - 1)
        trust = 1.0 if account.proven and not account.strikes else _UNPROVEN_WEIGHT
        verdicts.append(Verdict(look.tokens * trust * _LATE_WEIGHT**look.late, min(1.0, pace / look.pace)))
    return verdicts


def _is_copy(look: Look, others: Sequence[Look]) -> bool:
    sketches = [one.sketch for one in others if one.peer != look.peer]
    return bool(sketches) and float((torch.stack(sketches) @ look.sketch).max()) > _COPIED


def _bounds(scores: Sequence[float]) -> tuple[float, float]:
    """A score below the first is harmful, and one above the second good. Noisy scores say neither."""
    usual = median_high(scores or [0.0])
    if usual <= 0:
        return -math.inf, math.inf
    if len(scores) < 3:
        return -usual / 2, _GOOD * usual
    spread = median(abs(score - usual) for score in scores)
    return min(_POOR * usual, usual - _DEVIATIONS * spread), _GOOD * usual
