"""What the host tells each party about the pool."""

import hmac
from collections.abc import Mapping
from typing import Any

from potluck.cache import digest
from potluck.net.membership.messages import Description
from potluck.net.membership.roster import Roster
from potluck.planner.forecast import USUAL_CONTEXT
from potluck.planner.model_info import ModelInfo
from potluck.planner.pool import pipeline_cost
from potluck.pool.host.coordinator import Coordinator
from potluck.pool.messages import Hop, Orders, Route, Standing, Status


def orders_for(peer: str, pool: Coordinator, roster: Roster) -> Orders:
    return Orders(
        key=_key(peer, roster), load=pool.active.get(peer), fetch=pool.wanted.get(peer), training=pool.training
    )


def route_of(pool: Coordinator, roster: Roster, is_trainer: bool) -> Route:
    members = {peer: pool.members[peer] for peer in pool.active}
    hops = [
        Hop(
            peer=peer, name=roster.members.get(peer, ""), addresses=member.addresses, key=_key(peer, roster),
            layers=pool.active[peer], link_rate=member.offer.link_rate,
        )
        for peer, member in members.items()
        if member.offer and pool.serves
    ]  # fmt: skip
    shares = [1.0 if pool.is_ready(peer) else member.report.done for peer, member in members.items()]
    return Route(
        version=digest(repr((pool.active, pool.training))),
        hops=tuple(hops),
        done=round(min(shares, default=0.0), 2),
        training="yours" if is_trainer else "another's" if pool.training else "no",
        problem=_problem(pool, roster),
    )


def status_of(
    pool: Coordinator, roster: Roster, description: Description, clients: int, records: Mapping[str, Any]
) -> Status:
    standings = []
    for peer in dict.fromkeys([*pool.wanted, *pool.members]):
        member, span = pool.members[peer], pool.wanted.get(peer)
        if member.absent_since is not None and not span:
            continue
        settled = pool.is_ready(peer) and span == pool.active.get(peer)
        state: Any = (
            "away" if member.absent_since is not None else "spare" if not span else "ready" if settled else "loading"
        )
        standings.append(
            Standing(
                name=roster.members.get(peer, ""), layers=tuple(range(*span or (0,))), state=state,
                loaded=_layers(records.get(peer)),
                room_bytes=sum(size for size, _ in member.offer.rooms) if member.offer else 0,
                round_trip_s=member.offer.round_trip_s if member.offer else 0.0, offer=member.offer,
            )
        )  # fmt: skip
    joining = sum(one.connected and one.absent_since is not None for one in pool.members.values())
    return Status(
        model=description.name, quant=description.quant, ready=pool.serves and pool.wanted == pool.active,
        training=pool.training, clients=clients, joining=joining, members=tuple(standings),
        problem=_problem(pool, roster),
    )  # fmt: skip


def overview_of(status: Status, info: ModelInfo) -> dict[str, Any]:
    """For the page. Its speed is the members' alone, without a client's head and link."""
    found = status.model_dump(exclude={"members": {"__all__": {"offer", "loaded"}}})
    if status.ready:
        cost = pipeline_cost(info, *status.pipeline(), context=USUAL_CONTEXT)
        found |= {"tokens_per_s": 1 / cost.seconds, "limited_by": cost.limited_by}
    return found | {"layer_count": len(info.layers), "model_bytes": info.paged_bytes}


def _problem(pool: Coordinator, roster: Roster) -> str:
    stuck = {roster.members.get(peer): pool.members[peer].report.problem for peer in pool.active}
    return pool.problem or next((f"member {name} {problem}" for name, problem in stuck.items() if problem), "")


def _key(peer: str, roster: Roster) -> str:
    """What a member asks of its clients. It changes with the secret, which the member may never learn."""
    return hmac.digest(roster.secret.encode(), peer.encode(), "sha256").hex()


def _layers(record: Any) -> tuple[int, ...]:
    match record:
        case [int(start), int(stop)] if 0 <= start < stop <= 4096:
            return tuple(range(start, stop))
    return ()
