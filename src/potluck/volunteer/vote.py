"""A round's vote: each update is judged beside all that have come before it, and last round's. It uses no files.

An update's weight is settled when it is added to a sum. Its strike or good mark is settled at the round's end, when all
can vote. Last round's measurements live in memory, so after a restart only this round's vote.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from potluck.updates.flat_params import Sizes
from potluck.volunteer.slices import sizes_in
from potluck.volunteer.update_filter import Account, UpdateStats, Verdict, judge
from potluck.volunteer.weighting import key_of

_MOST_WRONG = 1 / 8  # of a sum, by weighted norms. Less does less harm than losing the rest would
_CLIPS_DIFFER = 4.0  # the factor by which honest updates may move the median norm within a round


class Vote:
    """Any thread may use it."""

    def __init__(self, moving: Sizes, fragments: int = 1) -> None:
        self._values = sum(moving.values())
        self._lock = threading.Lock()
        self._seen: dict[str, UpdateStats] = {}
        self._accounts: dict[str, Account] = {}  # of those who were seen
        self._cycle = deque[list[UpdateStats]](maxlen=fragments)  # those that passed in each of its rounds

    def weigh(self, stats: Sequence[UpdateStats], ledger: Mapping[str, Account], expected: int = 0) -> list[Verdict]:
        """Verdicts on some of `expected` updates, which from now on vote. It may be asked again."""
        judged = self.cast(stats, ledger, expected)
        return [judged[update.id] for update in stats]

    def cast(self, stats: Sequence[UpdateStats], ledger: Mapping[str, Account], expected: int) -> dict[str, Verdict]:
        """The same, but with the present verdict on every update so far, by id."""
        with self._lock:
            for update in stats:
                values = self._values if update.ranges is None else sum(sizes_in(update.ranges).values())
                self._seen[update.id] = replace(update, share=values / self._values)
                self._accounts[update.peer] = ledger[update.peer]
            return self._judge(expected)

    def has_seen(self, id: str) -> bool:
        return id in self._seen

    def overturn(self, summed: Mapping[str, Verdict], judged: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """Refusals for all the updates in a sum, if too much of it is what the present vote would keep out.

        Hostile volunteers can be the first, and so for a while the most. A sum cannot be taken apart.
        """
        used = {id: verdict for id, verdict in summed.items() if verdict.weight}
        with self._lock:
            sizes = {id: own.weight * own.clip * self._seen[id].step_norm for id, own in used.items() if id in judged}
        wrong = (size for id, size in sizes.items() if _is_wrong(used[id], judged[id]))
        if sum(wrong) <= _MOST_WRONG * sum(sizes.values()):
            return {}
        refusals = {id: judged[id].refusal for id in sizes}
        return {id: replace(own, weight=0.0, refusal=refusals.get(id) or "spoiled") for id, own in used.items()}

    def end_round(self, is_undone: bool) -> None:
        with self._lock:
            passed = [self._seen[id] for id, verdict in self._judge(0).items() if verdict.weight]
            if passed and not (is_undone and self._cycle):
                self._cycle.append(passed)
            self._seen, self._accounts = {}, {}

    def _judge(self, expected: int) -> dict[str, Verdict]:
        verdicts = judge(list(self._seen.values()), self._earlier(), self._accounts, expected)
        return dict(zip(self._seen, verdicts, strict=True))

    def _earlier(self) -> list[UpdateStats]:
        """Those of the last round that had one of these slices and fragments, or else of the very last."""
        keys = {key_of(update.ranges) for update in self._seen.values()}
        alike = (passed for passed in reversed(self._cycle) if any(key_of(one.ranges) in keys for one in passed))
        return next(alike, self._cycle[-1] if self._cycle else [])


def _is_wrong(then: Verdict, now: Verdict) -> bool:
    return now.refusal in ("huge", "harmful") or _CLIPS_DIFFER * now.clip < then.clip
