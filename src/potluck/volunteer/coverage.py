"""The host's record of who holds which slice, and of when each unit was last trained."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from potluck.volunteer.dealing import cover_of, deal_slice, slices_for
from potluck.volunteer.slices import Slice


@dataclass
class Holder:
    slice: Slice | None  # None is the whole model
    owes: int  # the first round that has no update from it yet
    has_unsent: bool = False  # whether its last task had it send only a fragment


@dataclass
class Coverage:
    holders: dict[str, Holder] = field(default_factory=dict)
    trained_at: list[int] = field(default_factory=list)  # for each unit, the latest round that has changed it

    def deal(
        self,
        sizes: Sequence[int],
        shares: Mapping[str, float],
        peer: str,
        number: int,
        relied_on: Collection[str],
        coming: Iterable[tuple[str, int, Slice | None]],
        fragment: int | None = None,
    ) -> tuple[Slice | None, int | None]:
        """A volunteer's slice for the round with this number, and its fragment. It sends all of a slice before another.

        Only the volunteers that are `relied_on` cover anything. `coming` are the tasks that are not merged yet: the
        volunteer, round and slice of each.
        """
        holder = self.holders.setdefault(peer, Holder(None, number))
        if shares.get(peer, 1) >= 1 or not sizes:
            holder.slice = None
            return None, fragment
        others = {one: self.slice_of(one) for one in relied_on if shares.get(one, 1) >= 1 or self.slice_of(one)}
        trained_at = self.trained_at or [-1] * len(sizes)
        earlier = set()
        for owner, round, slice in coming:
            if owner in relied_on and round == number:
                others[owner] = slice
            elif owner in relied_on and round < number:
                earlier.add((round, slice))
        for round, slice in earlier:
            trained_at = _marked(trained_at, slice, round)
        others.pop(peer, None)
        cover = cover_of(len(sizes), others.values())
        slice = deal_slice(sizes, shares[peer], cover, trained_at, holder.slice, f"{number} {peer}")
        if slice != holder.slice and holder.has_unsent and holder.slice in slices_for(sizes, shares[peer]):
            holder.has_unsent = False
            return holder.slice, None
        if slice != holder.slice:
            holder = self.holders[peer] = Holder(slice, number)
        holder.has_unsent = fragment is not None
        return slice, fragment

    def has_missed(self, peer: str, version: int) -> bool:
        """Whether the last round closed without an update that this volunteer owed."""
        return peer in self.holders and self.holders[peer].owes < version

    def record(self, count: int, number: int, merged: Iterable[tuple[str, Slice | None]], undone: bool) -> None:
        """The round with this number has merged these volunteers' slices, of `count` units in all."""
        self.trained_at = self.trained_at or [number - 1] * count  # release 0.1.0 kept no record, and no slices
        for peer, slice in merged:
            self.holders.setdefault(peer, Holder(slice, number)).owes = number + 1
            if not undone:
                self.trained_at = _marked(self.trained_at, slice, number)

    def slice_of(self, peer: str) -> Slice | None:
        return self.holders[peer].slice if peer in self.holders else None


def _marked(trained_at: Sequence[int], slice: Slice | None, number: int) -> list[int]:
    units = range(*slice) if slice else range(len(trained_at))
    return [max(own, number) if unit in units else own for unit, own in enumerate(trained_at)]
