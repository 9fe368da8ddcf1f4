"""Who is here, and what they are told: a thread for each volunteer, and one that keeps the time."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from potluck.errors import PotluckError
from potluck.net.membership.admission import Admission, Handler
from potluck.net.membership.catalogue import Catalogue
from potluck.net.membership.messages import Hello, Leave, Refusal, expect
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, Message
from potluck.net.transport.node import OPEN_S, Node
from potluck.net.transport.records import Records
from potluck.net.transport.stream import Stream
from potluck.volunteer.host.host_state import HostState, write_host_state
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.host.uplink_meter import UplinkMeter
from potluck.volunteer.messages import (
    Contribution,
    Ledger,
    News,
    Seeding,
)  # fmt: skip
from potluck.volunteer.pacing import MOST_VOLUNTEERS, Traffic
from potluck.volunteer.update_filter import MOST_STRIKES

_TICK_S = 0.1
_RETURN_S = 20.0  # that volunteers get to come back to a restarted host, before a round closes without them
_DROPPED = Refusal(reason="the host has dropped this volunteer, as its updates kept doing harm.", kind="failure")


class Coordinator:
    """The book is changed only under `lock`."""

    def __init__(
        self,
        node: Node,
        folder: HostFolder,
        catalogue: Catalogue,
        host_state: HostState,
        terms: Terms,
        note: Callable[[str], None],
    ) -> None:
        self._node, self._host_state, self._terms, self._note = node, host_state, terms, note
        handlers = {"brief": self._brief, "join": self._join, "status": self._status}
        self._admission = Admission(folder, catalogue, MOST_VOLUNTEERS, handlers, self._remove, note)
        self.lock, self._rounds, self._model = self._admission.lock, host_state.rounds, catalogue.description.name
        self.held_out_loss: float | None = None
        self.failure: Exception | None = None
        self.links: dict[str, Link] = {}
        self.seeders: set[str] = set()
        self._direct: set[str] = set()
        self.uplink = UplinkMeter()
        self._opened_s, self._origin = host_state.clock_s, time.monotonic() - host_state.clock_s
        self._absent = {task.peer for task in host_state.rounds.tasks.values()}
        for peer in self._absent:
            host_state.rounds.arrive(peer)
        self._closed = threading.Event()
        self._record_keys: dict[str, str] = {}
        self._records = Records(node, self._record_keys.get)
        self._records.keep()
        self._ticker = threading.Thread(target=self._keep_time, daemon=True)
        self._ticker.start()

    def open(self, handlers: Mapping[str, Handler]) -> None:
        self._admission.handlers |= handlers
        self._node.serve(self._admission.handle)

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin

    def name_of(self, peer: str) -> str:
        return self._admission.roster.members.get(peer, "removed")

    def traffic(self) -> Traffic:
        return self._terms.traffic(self.uplink.rate, self._host_state.merge_s)

    def save(self) -> None:
        with self.lock:
            self._host_state.clock_s = self.now
            write_host_state(self._terms.state, self._host_state.text())

    def ledger(self) -> Ledger:
        rounds, members = self._rounds, []
        for peer, own in sorted(rounds.ledger.items(), key=lambda item: -item[1].tokens):
            here = "away" if peer not in self.links else "training" if peer in rounds.present else "starting"
            members.append(
                Contribution.model_validate({
                    "name": self.name_of(peer), "tokens": own.tokens, "updates": own.updates, "refused": own.refused,
                    "state": "dropped" if own.dropped else here,
                })
            )  # fmt: skip
        return Ledger(
            model=self._model, ready=self._host_state.began_s is not None, round=rounds.version, rounds=rounds.expected,
            held_out_loss=self.held_out_loss, members=tuple(members[: 2 * MOST_VOLUNTEERS]),
        )  # fmt: skip

    def overview(self) -> dict[str, Any]:
        with self.lock:
            ledger = self.ledger()
        return {"volunteers": ledger.model_dump()["members"], "steps": ledger.rounds, "waiting": not ledger.ready}

    def see_off(self) -> None:
        """Wait until the volunteers have heard that the run has ended."""
        deadline = self.now + OPEN_S
        while self.now < deadline and (self.links or self._absent or self.now < self._opened_s + OPEN_S / 2):
            time.sleep(_TICK_S)

    def close(self) -> None:
        self._closed.set()
        self._ticker.join()
        self._records.close()

    def _keep_time(self) -> None:
        try:
            while not self._closed.wait(_TICK_S):
                with self.lock:
                    self._admission.reread()
                    if self.now > self._opened_s + _RETURN_S:
                        while self._absent:
                            self._rounds.lose(self._absent.pop())
                    self._rounds.due(self.now)
                    self._share_out()
                self._node.check()
        except Exception as error:
            self.failure = error

    def _share_out(self) -> None:
        """Choose whom the host serves itself."""
        order = sorted(self.links, key=lambda peer: peer not in self.seeders)
        self._direct = set(order[: self.traffic().direct(len(order), len(self.seeders))])

    def _remove(self, peer: str) -> None:
        if peer in self._rounds.ledger:
            self._rounds.ledger[peer].strikes = MOST_STRIKES

    def _brief(self, stream: Stream, _: Hello) -> None:
        stream.send(self._admission.welcome())
        stream.end_with(self._terms.brief(self.traffic(), self._rounds))

    def _status(self, stream: Stream, _: Hello) -> None:
        stream.send(self._admission.welcome())
        with self.lock:
            ledger = self.ledger()
        stream.end_with(ledger)

    def _join(self, stream: Stream, hello: Hello) -> None:
        peer, rounds, name = stream.peer, self._rounds, self._admission.enrol(stream.peer, hello)
        self._record_keys[peer] = key = secrets.token_hex(16)
        stream.send(self._admission.welcome(name, key))
        link = Link(stream)
        with self.lock:
            if older := self.links.get(peer):
                older.close()
            self.links[peer] = link
            self._absent.discard(peer)
            if any(task.peer == peer for task in rounds.tasks.values()):
                rounds.arrive(peer)  # it may be in the middle of one
            rounds.enrol(peer)
            self._share_out()
        self._note(f"{name} has joined.")

        def take(message: Message) -> None:
            if isinstance(message, Leave):
                rounds.hold(peer, (), self.now)
                raise LinkError("it has left")
            expect(message, Seeding)
            self.seeders.add(peer)

        def view() -> Message:
            if (own := rounds.ledger[peer]).dropped:
                return _DROPPED
            return News(
                version=rounds.version, called=rounds.called, rounds=rounds.expected, direct=peer in self._direct,
                ended=rounds.ended, tokens=own.tokens,
            )  # fmt: skip

        try:
            with contextlib.suppress(PotluckError):
                self._admission.attend(link, hello, view, take)
        finally:
            with self.lock:
                if self.links.get(peer) is link:
                    del self.links[peer], self._record_keys[peer]
                    self.seeders.discard(peer)
                    rounds.lose(peer)
                    if not rounds.ended:
                        self._note(f"{name} has {'been dropped' if rounds.ledger[peer].dropped else 'gone'}.")
