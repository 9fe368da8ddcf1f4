"""The pool that is asked about: a real one, a described one, or the smallest that would hold the model."""

from dataclasses import dataclass

from potluck.cli.plan.testbed import ANY_DISK_BYTES, Testbed
from potluck.errors import PotluckError, UsageError
from potluck.net.membership.preflight import check_invite
from potluck.planner import budget
from potluck.planner.cost import Cost, hop_cost
from potluck.planner.model_info import ModelInfo
from potluck.planner.pool import MOST_MEMBERS, Offer, assign_alike, offer_of, pipeline_cost
from potluck.units import format_roughly, format_size


@dataclass(frozen=True)
class Members:
    offers: list[Offer]
    split: list[range]

    def cost(self, info: ModelInfo, testbed: Testbed, context: int, tokens: int) -> Cost:
        """A pass, from leaving the client until it is back."""
        own = hop_cost(info.width, tokens, testbed.round_trip_s, testbed.link_rate)
        return own + pipeline_cost(info, self.offers, self.split, tokens, context)

    def note(self, info: ModelInfo) -> str:
        sizes = [sum(layer.paged_bytes for layer in info.layers[own.start : own.stop]) for own in self.split]
        rooms = [sum(room for room, _ in offer.rooms) for offer in self.offers]
        paged_bytes = max(size - room for size, room in zip(sizes, rooms, strict=True))
        paging = f", and pages {format_roughly(paged_bytes)} of that" if paged_bytes > 0 else ""
        return (
            "A pool's rows give the client's memory and disk. "
            f"A member stores up to {format_roughly(max(sizes))} of weights{paging}."
        )


def ask_pool(invite: str, name: str, layers: int) -> tuple[Members, str | None]:
    """A running pool's members, and its host's --quant."""
    checked, _ = check_invite(invite, for_a_pool=True)
    from potluck.net.membership.dialer import ask_status
    from potluck.pool.messages import Status

    status = ask_status(checked, Status)
    if not status.ready:
        problem = status.problem or "the pool is not ready. Try again when `potluck status` says that it is"
        raise PotluckError(f"{problem}.")
    if sum(len(one.layers) for one in status.members) != layers:
        raise UsageError(f"this pool runs {status.model}, not {name}.")
    return Members(*status.pipeline()), status.quant


def described_pool(info: ModelInfo, testbed: Testbed) -> Members | None:
    """The described pool, or else the smallest that would hold the model. None if no pool would help."""
    count = testbed.described.machines
    least_bytes = budget.least_room_bytes(info, 0)
    member = testbed.member(info)
    if member.cpu.room_bytes < least_bytes:
        if count:
            needed = testbed.member_footprint.quoted_bytes(least_bytes)
            raise UsageError(f"a member needs at least {format_size(needed)} of RAM. Raise --member-ram.")
        return None
    offer = offer_of(info, member, 0, ANY_DISK_BYTES, testbed.round_trip_s, testbed.link_rate)
    count = count or int(1.25 * info.paged_bytes / max(1, sum(size for size, _ in offer.rooms))) + 1
    if not testbed.described.machines and not 1 < count <= MOST_MEMBERS:
        return None
    split = assign_alike(info, offer, count)
    return Members([offer] * len(split), split)


def pool_notes(members: int, testbed: Testbed) -> list[str]:
    link = f"{testbed.link_rate * 8 / 1e6:,.3g} Mbit/s".replace("1e+03 M", "1 G")
    notes = [f"Links are {link}, with round trips of {testbed.round_trip_s * 1000:g} ms."]
    count = testbed.described.machines
    if count and members < count:
        notes.append(
            f"Of {count:,} machines, {members:,} would hold layers: a layer is never split, and each hop takes time."
        )
    if members > MOST_MEMBERS:
        notes.append(f"A host admits {MOST_MEMBERS} members, so a larger pool is only theory.")
    return notes
