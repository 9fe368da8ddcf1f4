"""The DiLoCo host's membership: a thread for each volunteer's control link, and one for the rounds' deadlines."""

import random
import threading
import time
from functools import partial
from typing import Any

from potluck.net.membership.admission import TICK_S, Admission
from potluck.net.membership.catalogue import Catalogue
from potluck.net.membership.messages import Refusal, expect
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.message import Message
from potluck.net.transport.node import OPEN_S, Node
from potluck.net.transport.releases import V0_2
from potluck.net.transport.stream import Stream, start_thread
from potluck.progress import Reporter
from potluck.volunteer import swarm
from potluck.volunteer.groups.grouping import Grouping
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.host.uplink import UplinkMeter
from potluck.volunteer.messages import Contribution, Ledger, News, Seeding, Source, Way
from potluck.volunteer.pacing import MOST_VOLUNTEERS, Exchange, Traffic
from potluck.volunteer.update_filter import MOST_STRIKES

_RETURN_S = 20.0  # that volunteers get to come back to a restarted host, before a round closes without them
_DROPPED = Refusal(reason="the host has dropped this volunteer, as its updates kept doing harm.", kind="failure")


class Coordinator(Admission):
    """`state` is changed only under `lock`."""

    def __init__(
        self, folder: HostFolder, catalogue: Catalogue, state: HostState, terms: Terms, reporter: Reporter
    ) -> None:
        super().__init__(folder, catalogue, MOST_VOLUNTEERS, reporter.note)
        self.handlers["brief"] = partial(self._reply, lambda: terms.brief(self.traffic(), state.rounds))
        self.handlers["status"] = partial(self._reply, self.ledger)
        self.state, self.terms, self._rounds = state, terms, state.rounds
        self.held_out_loss: float | None = None
        self.failures: list[Exception] = []
        self.seeders: dict[str, Source] = {}  # in the order in which they became ready
        self.grouping = Grouping(state.rounds)
        self._order: list[str] = []  # of the swarm, whose first `_direct` download from the host
        self._direct = 0
        self.uplink = UplinkMeter()
        self._opened_s = state.clock_s
        self._origin = time.monotonic() - state.clock_s
        self._absent = {task.peer for task in state.rounds.tasks.values()}
        for peer in self._absent:
            state.rounds.arrive(peer)
        for peer in self.roster.removed:  # perhaps while the host was stopped
            self._remove(peer)
        self._closed = threading.Event()

    def open(self, node: Node) -> None:
        super().open(node)
        self._ticker = start_thread(self._keep_time, self.failures.append)

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin

    def name_of(self, peer: str) -> str:
        return self.roster.members.get(peer, "removed")

    def traffic(self) -> Traffic:
        return self.terms.traffic(self.uplink.rate, self.state.merge_s)

    def exchange(self) -> Exchange:
        return self.traffic().exchange(max(1, len(self.links)), len(self.seeders))

    def open_to(self, peer: str) -> Stream:
        """A stream to a volunteer, over the connection that it made."""
        return self._node.open(peer)

    def way(self, peer: str, names: tuple[str, ...]) -> Way:
        """What a volunteer that has these bases must download, and from whom."""
        with self.lock:  # a generation is saved by the time that the lock is free
            parents = swarm.parents(self._order, len(self.seeders), self._direct, peer) if peer in self._order else ()
            others = [source for source in self.seeders.values() if source.peer != peer]
            return Way(
                generations=self.state.way(names),
                parents=tuple(self.seeders[one] for one in parents),
                seeders=tuple(random.sample(others, min(len(others), swarm.MOST_LISTED))),
            )

    def save(self) -> None:
        with self.lock:
            self.state.clock_s = self.now
            self.state.write(self.terms.state)

    def ledger(self) -> Ledger:
        with self.lock:
            ranked = sorted(self._rounds.ledger, key=lambda peer: -self._rounds.ledger[peer].tokens)
            return Ledger(
                model=self._catalogue.description.name,
                ready=self.state.began_s is not None,
                round=self._rounds.version,
                rounds=self._rounds.expected,
                held_out_loss=self.held_out_loss,
                members=tuple(map(self._contribution, ranked[: 2 * MOST_VOLUNTEERS])),
            )

    def overview(self) -> dict[str, Any]:
        ledger = self.ledger()
        return {"volunteers": ledger.model_dump()["members"], "steps": ledger.rounds, "waiting": not ledger.ready}

    def wait_for_departures(self) -> None:
        """Wait until the volunteers have heard that the run has ended."""
        deadline = self.now + OPEN_S
        while self.now < deadline and (self.links or self._absent or self.now < self._opened_s + OPEN_S / 2):
            time.sleep(TICK_S)

    def close(self) -> None:
        self._closed.set()
        self._ticker.join()
        self._records.close()

    def _contribution(self, peer: str) -> Contribution:
        own, name = self._rounds.ledger[peer], self.name_of(peer)
        with_state = partial(Contribution, name=name, tokens=own.tokens, updates=own.updates, refused=own.refused)
        if own.dropped:
            return with_state(state="dropped")
        if peer not in self.links:
            return with_state(state="away")
        if slice := self._rounds.coverage.slice_of(peer):
            with_state = partial(with_state, slice=self.terms.units.describe(slice))
        return with_state(state="training" if peer in self._rounds.present else "starting")

    def _keep_time(self) -> None:
        while not self._closed.wait(TICK_S):
            with self.lock:
                self.reread()
                if self.now > self._opened_s + _RETURN_S:
                    while self._absent:
                        self._rounds.lose(self._absent.pop())
                self._rounds.due(self.now)
                self._choose_direct()
            self._node.daemon.check()

    def _choose_direct(self) -> None:
        """Put the swarm in order. Release 0.1.0 takes a whole file from one seeder, slowly, so it comes early."""
        others = (peer for peer in self.links if peer not in self.seeders)
        self._order = [*self.seeders, *sorted(others, key=self.release_of)]
        self._direct = self.exchange().direct

    def _remove(self, peer: str) -> None:
        if peer in self._rounds.ledger:
            self._rounds.ledger[peer].strikes = MOST_STRIKES

    def _arrive(self, peer: str) -> None:
        self._absent.discard(peer)
        if any(task.peer == peer for task in self._rounds.tasks.values()):
            self._rounds.arrive(peer)  # it may be in the middle of one
        self._rounds.enrol(peer)
        self._forget(peer)  # what it said on an earlier link
        if self.release_of(peer) >= V0_2:
            self.grouping.able.add(peer)
        self._choose_direct()

    def _take(self, peer: str, message: Message) -> None:
        seeding = expect(message, Seeding)
        if seeding.addresses:
            self.seeders[peer] = Source(peer=peer, addresses=seeding.addresses)
            self.grouping.offers[peer] = seeding.members
            self._choose_direct()

    def _forget(self, peer: str) -> None:
        self.seeders.pop(peer, None)
        self.grouping.offers.pop(peer, None)
        self.grouping.able.discard(peer)

    def _view(self, peer: str) -> Message:
        rounds, own = self._rounds, self._rounds.ledger[peer]
        if own.dropped:
            return _DROPPED
        return News(
            version=rounds.version,
            called=rounds.called,
            rounds=rounds.expected,
            direct=peer in self._order[: self._direct],
            ended=rounds.ended,
            tokens=own.tokens,
        )

    def _depart(self, stream: Stream, left: bool) -> str:
        peer, rounds = stream.peer, self._rounds
        if left:
            rounds.hold(peer, (), self.now)
        del self._record_keys[peer]
        self._forget(peer)
        self._choose_direct()
        rounds.lose(peer)
        if rounds.ended:
            return ""
        return "been dropped" if rounds.ledger[peer].dropped else "gone"
