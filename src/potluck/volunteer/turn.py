"""What a round's accepted updates hold, and which of those tensors have their turn to be merged."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from potluck.updates.flat_params import Read, Sizes, Span
from potluck.volunteer.jury import Entry
from potluck.volunteer.outer_rules import slice_factor
from potluck.volunteer.update_filter import Verdict
from potluck.volunteer.weighting import Weighting


@dataclass(frozen=True)
class Turn:
    total: Read  # the weighted sum
    weighting: Weighting
    arrived: Sizes
    due: Sizes  # the tensors that are to change now

    @classmethod
    def of(
        cls,
        moving: Sizes,
        entries: Sequence[Entry],
        verdicts: Mapping[str, Verdict],
        total: Read,
        fragment: Collection[str] | None,
    ) -> "Turn":
        """The round's fragment is due, and so is any tensor that all who train it have sent.

        A slice that goes round may have nobody in its fragments' turns, and would otherwise wait for ever.
        """
        used = [entry for entry in entries if verdicts[entry.id].weight]
        weighting = Weighting(moving, [(entry.ranges, verdicts[entry.id].weight, entry.late) for entry in used])
        arrived = arrived_in(moving, entries, verdicts)
        unsent = {name for entry in used for name in entry.ranges or moving if name not in (entry.sent or moving)}
        waiting = unsent.difference(fragment or ())
        due = {name: size for name, size in arrived.items() if name not in waiting}
        return cls(total, weighting, arrived, due or arrived)

    def mean(self, span: Span) -> torch.Tensor:
        """Over all who train these values, as if those who have not sent them had sent zeros."""
        sums = self.total(span)
        for at, cover in self.weighting.at(span):
            if cover:
                sums[at] *= slice_factor(cover) / cover.weight
        return sums


def arrived_in(moving: Sizes, entries: Sequence[Entry], verdicts: Mapping[str, Verdict]) -> Sizes:
    """The tensors that any accepted update has."""
    names = {name for entry in entries if verdicts[entry.id].weight for name in entry.sent or moving}
    return {name: size for name, size in moving.items() if name in names}
