"""Robust aggregation: which untrusted updates are refused, and how the rest are weighted and clipped.

An update is compared with those of its own slice. Hostile volunteers may be the most in one slice, so what is usual
there is bounded by what is usual in the whole crowd.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_high, median_low

import torch

from potluck.volunteer.slices import Ranges
from potluck.volunteer.weighting import key_of

MOST_LATE = 2  # rounds
LATE_WEIGHT, _UNPROVEN_WEIGHT = 0.5, 0.1
_HUGE = 10.0  # times the usual norm
_COPIED, _LEAST_COMPARED = 0.99, 32  # a cosine, and the values that it takes
_POOR, _GOOD, _DEVIATIONS = 0.25, 0.5, 4.0  # shares of the usual score; and how far from the others a poor one lies
_QUORUM = 3  # of two that disagree, either may be right
_SLICES_DIFFER = 4.0  # the factor by which a slice's usual norm or score may differ from the crowd's
MOST_STRIKES = 5


@dataclass(frozen=True)
class Verdict:
    weight: float = 0.0
    clip: float = 1.0
    refusal: str = ""
    mark: int = 0  # 1 for a good update, and -1 for one that earns a strike
    norm: float = 0.0  # and the score that it was judged by, which are stored with it. 0 if it had no vote
    score: float = 0.0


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

    @property
    def trusted(self) -> bool:
        return self.proven and not self.strikes

    def note(self, verdict: Verdict) -> None:
        if verdict.refusal:
            self.refused += 1
        if verdict.mark > 0:
            self.proven = True
        if not self.dropped:
            self.strikes = max(0, self.strikes - verdict.mark)


@dataclass(frozen=True)
class UpdateStats:
    """The host's measurements of an update. A malformed one has an infinite norm."""

    peer: str
    tokens: int
    steps: int
    late: int
    norm: float
    score: float  # its cosine with the negative gradient of the held-out loss, on its slice
    sketch: torch.Tensor | None = None  # a few values from secret places, with zeros outside its slice
    id: str = ""
    ranges: Ranges | None = None  # its slice
    share: float = 1.0  # of the model's values that its slice has
    earlier_steps: int = 0  # that it has too, as its fragment was not sent in their rounds

    @property
    def step_norm(self) -> float:
        """Its norm, made comparable between updates of more and fewer steps, and of more and fewer values."""
        return self.norm / math.sqrt((self.steps + self.earlier_steps) * self.share)

    @property
    def all_tokens(self) -> float:
        return self.tokens * (1 + self.earlier_steps / self.steps)


@dataclass(frozen=True)
class _Limits:
    """What is usual among some updates."""

    huge: float  # the step norm above which an update is refused
    clip: float
    score: float
    poor: float  # the score below which it is harmful
    good: float
    strikes_huge: bool  # whether enough have voted to give a strike
    strikes_poor: bool


def judge(
    stats: Sequence[UpdateStats], earlier: Sequence[UpdateStats], ledger: Mapping[str, Account], expected: int = 0
) -> list[Verdict]:
    """Weigh a round's updates so far, in order of arrival. `earlier` were accepted last round.

    Hostile volunteers need not train, so they can be the first. Until over half of those `expected` are there, last
    round's updates vote too. As times change, that vote gives no strikes, and only lowers a trusted volunteer's weight.
    """
    refusals = _unusable(stats, earlier)
    left = [update for index, update in enumerate(stats) if index not in refusals]
    is_early = bool(earlier) and 2 * len(stats) <= expected
    limits = _limits_by_slice([*left, *earlier], ()) if is_early else _limits_by_slice(left, earlier)
    accounts = {update.peer: copy.copy(ledger[update.peer]) for update in stats}
    verdicts = []
    for index, update in enumerate(stats):
        account = accounts[update.peer]
        if refusal := refusals.get(index):
            verdict = Verdict(refusal=refusal, mark=-1 if refusal == "malformed" else 0)
        else:
            verdict = _weigh(update, limits[key_of(update.ranges)], account, is_early)
            verdict = replace(verdict, norm=update.norm, score=update.score)
        account.note(verdict)
        verdicts.append(verdict)
    return verdicts


def _weigh(update: UpdateStats, limits: _Limits, account: Account, is_early: bool) -> Verdict:
    if update.step_norm > limits.huge:
        return Verdict(refusal="huge", mark=-1 if limits.strikes_huge and not is_early else 0)
    is_poor = update.score < limits.poor
    if is_poor and not (is_early and account.trusted):
        return Verdict(refusal="harmful", mark=-1 if limits.strikes_poor and not is_early else 0)
    mark = 1 if update.score > limits.good else 0
    after = copy.copy(account)
    after.note(Verdict(mark=mark))
    trust = 1.0 if after.trusted and not is_poor else _UNPROVEN_WEIGHT
    weight = update.all_tokens * trust * LATE_WEIGHT**update.late
    return Verdict(weight, clip=min(1.0, limits.clip / update.step_norm), mark=mark)


def _unusable(stats: Sequence[UpdateStats], earlier: Sequence[UpdateStats]) -> dict[int, str]:
    """The refusals that need no vote."""
    refusals: dict[int, str] = {}
    updates = [*earlier, *stats]
    likes = _likes(updates)
    for index, update in enumerate(stats):
        place = len(earlier) + index
        originals = (at for at in likes[place] if at < place and at - len(earlier) not in refusals)
        if not 0 < update.norm < math.inf:
            refusals[index] = "malformed" if update.norm else "empty"
        elif update.late > MOST_LATE:
            refusals[index] = "late"
        elif any(updates[at].peer != update.peer for at in originals):
            refusals[index] = "copied"
    return refusals


def _likes(updates: Sequence[UpdateStats]) -> Mapping[int, list[int]]:
    """For each update, those that are nearly the same wherever it has values, or at least in half of those places."""
    likes: dict[int, list[int]] = defaultdict(list)
    sketched = {index: one.sketch for index, one in enumerate(updates) if one.sketch is not None}
    if not sketched:
        return likes
    indices, sketches = list(sketched), torch.stack(list(sketched.values()))
    present, squares = sketches.ne(0).float(), sketches.square()
    least = min(_LEAST_COMPARED, sketches.shape[1])
    for rows in torch.arange(len(indices)).split(64):
        norms = (squares[rows] @ present.T).mul_(present[rows] @ squares.T).sqrt_()
        is_compared = present[rows] @ present.T >= (present[rows].sum(1, keepdim=True) / 2).clamp_(min=least)
        for row, column in (is_compared & (sketches[rows] @ sketches.T > _COPIED * norms)).nonzero().tolist():
            likes[indices[int(rows[row])]].append(indices[column])
    return likes


def _limits_by_slice(voters: Sequence[UpdateStats], earlier: Sequence[UpdateStats]) -> dict[Hashable, _Limits]:
    before = _by_slice(earlier)
    limits = {key: _limits(own, before[key]) for key, own in _by_slice(voters).items()}
    if len(limits) < 2:
        return limits
    crowd = _limits(voters, earlier)
    return {key: _bounded(own, crowd) for key, own in limits.items()}


def _by_slice(updates: Iterable[UpdateStats]) -> defaultdict[Hashable, list[UpdateStats]]:
    slices = defaultdict(list)
    for update in updates:
        slices[key_of(update.ranges)].append(update)
    return slices


def _limits(voters: Sequence[UpdateStats], earlier: Sequence[UpdateStats]) -> _Limits:
    norms = [one.step_norm for one in voters]
    if len(voters) < _QUORUM:
        norms += [one.step_norm for one in earlier]
    usual_norm = median_low(norms) if len(norms) >= _QUORUM else max(norms)
    sized = [one for one in voters if one.step_norm <= _HUGE * usual_norm]
    usual_score = median_high([one.score for one in sized] or [0.0])
    poor, good = _bounds([one.score for one in sized], usual_score, [one.score for one in earlier])
    kept = [one.step_norm for one in sized if one.score >= poor]
    clip = median(kept) if len(kept) >= _QUORUM else 2 * usual_norm  # one or two cannot outvote a real change in norm
    has_quorum = len(voters) >= _QUORUM
    return _Limits(_HUGE * usual_norm, clip, usual_score, poor, good, has_quorum, has_quorum)


def _bounds(scores: Sequence[float], usual: float, earlier: Sequence[float]) -> tuple[float, float]:
    """The scores below which an update is harmful and above which it is good. Noisy scores say neither.

    A few scores often lie close together by chance, so they count as no closer than the last ones did.
    """
    if usual <= 0:
        return -math.inf, math.inf
    if len(scores) < _QUORUM:
        return -usual / 2, _GOOD * usual
    spread = max(_spread(scores), _spread(earlier or scores))
    return min(_POOR * usual, usual - _DEVIATIONS * spread), _GOOD * usual


def _spread(scores: Sequence[float]) -> float:
    usual = median_high(scores)
    return median(abs(score - usual) for score in scores)


def _bounded(own: _Limits, crowd: _Limits) -> _Limits:
    """A slice's limits within the crowd's. Other slices give no strikes for a score: it may be this slice's nature."""
    own = replace(own, huge=_near(own.huge, crowd.huge), clip=_near(own.clip, crowd.clip))
    own = replace(own, strikes_huge=crowd.strikes_huge)
    if crowd.score <= 0:
        return own
    own = replace(own, good=max(own.good if own.score > 0 else 0.0, crowd.good / _SLICES_DIFFER))
    if own.score > 0:
        return own
    return replace(own, poor=min(crowd.poor, -crowd.score / 2), strikes_poor=False)


def _near(value: float, other: float) -> float:
    return min(max(value, other / _SLICES_DIFFER), other * _SLICES_DIFFER)
