"""Judging a round's files a few at a time: each is checked, measured and put to the vote, and then added up."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from potluck.errors import UsageError
from potluck.updates.flat_params import Read, Sizes, Span
from potluck.updates.update_file import UpdateFile, header_bytes, specs_of
from potluck.volunteer.replica import UP_BITS, shapes_of
from potluck.volunteer.scoring import Scorer
from potluck.volunteer.slices import Ranges, overlap, sizes_in
from potluck.volunteer.update_filter import Account, UpdateStats, Verdict
from potluck.volunteer.vote import Vote


@dataclass(frozen=True)
class Entry:
    """An update that has arrived, by itself or in its group's weighted mean."""

    path: Path
    id: str
    peer: str
    base: str | None  # the base that its header must name
    tokens: int
    steps: int
    late: int  # staleness, in rounds
    ranges: Ranges | None = None  # the slice that was dealt to it
    verdict: Verdict | None = None  # in a group, the one by which it was weighted
    gain: float = 1.0  # what the group's file is to be multiplied by
    fragment: Ranges | None = None  # the part of its slice that was asked for, if not all
    earlier_steps: int = 0  # as in `UpdateStats`

    @property
    def sent(self) -> Ranges | None:
        return self.fragment or self.ranges


class Jury:
    def __init__(self, scorer: Scorer, moving: Sizes, fragments: int = 1) -> None:
        self._scorer, self._moving = scorer, moving
        self._vote = Vote(moving, fragments)
        self.weigh, self.end_round = self._vote.weigh, self._vote.end_round

    def take(
        self,
        entries: Sequence[Entry],
        taken: Mapping[str, Verdict],
        ledger: Mapping[str, Account],
        expected: int | None,
        files: contextlib.ExitStack,
    ) -> tuple[dict[str, Verdict], Read]:
        """Every entry's verdict, and the weighted sum of those not yet `taken`. `expected` is None at the close.

        If the vote turns against what was taken, none of that has a weight any more.
        """
        fresh = [entry for entry in entries if entry.id not in taken]
        updates = {path: self._open(entry, files) for path, entry in {one.path: one for one in fresh}.items()}
        alone = [entry for entry in fresh if not entry.verdict and not ledger[entry.peer].dropped]
        stats = [*self._recall(entries, taken), *self._inspect(alone, updates)]
        judged = self._vote.cast(stats, ledger, expected or 0)
        verdicts = {**taken, **self._vote.overturn(taken, judged)}
        groups: dict[Path, dict[str, Verdict]] = defaultdict(dict)
        for entry in fresh:
            if entry.verdict:  # a sum that is lost is not its members' fault
                groups[entry.path][entry.id] = entry.verdict if updates[entry.path] else Verdict(refusal="lost")
        for group in groups.values():
            verdicts |= group | self._vote.overturn(group, judged)
        verdicts |= {entry.id: judged[entry.id] for entry in alone}
        factors: dict[Path, float] = defaultdict(float)
        for entry in fresh:
            verdict = verdicts.setdefault(entry.id, Verdict(refusal="dropped"))
            factors[entry.path] += verdict.weight * (entry.gain if entry.verdict else verdict.clip)
        if expected is None:
            verdicts |= {id: replace(verdicts[id], mark=judged[id].mark) for id in verdicts.keys() & judged.keys()}
        ranges = {entry.path: entry.sent for entry in fresh}
        terms = [(update, ranges[path], factors[path]) for path, update in updates.items() if update and factors[path]]

        def weighted_sum(span: Span) -> torch.Tensor:
            total = torch.zeros(span.size)
            for update, own, factor in terms:
                if hit := overlap(own, span):
                    total[hit[0]].add_(update.read(hit[1]), alpha=factor)
            return total

        return verdicts, weighted_sum

    def _recall(self, entries: Sequence[Entry], taken: Mapping[str, Verdict]) -> list[UpdateStats]:
        """The measurements of those that were weighed before a restart, or in their group before this round."""
        weighed = ((one, taken.get(one.id, one.verdict)) for one in entries if not self._vote.has_seen(one.id))
        return [_stats(one, verdict.norm, verdict.score) for one, verdict in weighed if verdict and verdict.norm]

    def _open(self, entry: Entry, files: contextlib.ExitStack) -> UpdateFile | None:
        """None unless it is sound, and has the very values that were asked for."""
        with contextlib.suppress(UsageError):
            update = files.enter_context(UpdateFile(entry.path, header_bytes(self._moving)))
            sizes = self._moving if entry.sent is None else sizes_in(entry.sent)
            bits = update.bits if entry.verdict else UP_BITS
            fits = update.bits == bits and update.specs == specs_of(shapes_of(sizes), bits)
            if fits and (entry.verdict or update.header.base == entry.base):
                update.verify()
                return update
        return None

    def _inspect(self, entries: Sequence[Entry], updates: Mapping[Path, UpdateFile | None]) -> list[UpdateStats]:
        opened = {entry.id: (update, entry.sent) for entry in entries if (update := updates[entry.path])}
        measured = dict(zip(opened, self._scorer.inspect(list(opened.values())), strict=True))
        return [_stats(one, *measured.get(one.id, (math.inf, 0.0, None))) for one in entries]


def _stats(one: Entry, norm: float, score: float, sketch: torch.Tensor | None = None) -> UpdateStats:
    stats = UpdateStats(one.peer, one.tokens, one.steps, one.late, norm, score, sketch, one.id, one.sent)
    return replace(stats, earlier_steps=one.earlier_steps)
