"""A pool's server: a thread for each stream, and a main loop that runs the coordinator."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable
from typing import Any, NoReturn

from potluck.errors import PotluckError
from potluck.net.membership.admission import TICK_S, Admission
from potluck.net.membership.catalogue import Catalogue
from potluck.net.membership.messages import Done, Hello, Leave, Refusal, expect
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, Message
from potluck.net.transport.node import Node
from potluck.net.transport.records import Records
from potluck.net.transport.stream import Stream
from potluck.planner.pool import MOST_MEMBERS
from potluck.pool.host import views
from potluck.pool.host.coordinator import GRACE_S, Coordinator
from potluck.pool.messages import Claim, Offered, Report, Status


class Host:
    def __init__(self, node: Node, folder: HostFolder, catalogue: Catalogue, note: Callable[[str], None]) -> None:
        self._node, self._folder, self._catalogue, self._note = node, folder, catalogue, note
        handlers = {"join": self._join, "use": self._use, "status": self._status, "relay": self._relay}
        self._admission = admission = Admission(folder, catalogue, MOST_MEMBERS, handlers, self._forget, note)
        self._lock, roster = admission.lock, admission.roster
        layers = roster.layers if roster.edition == catalogue.description.edition else {}
        earlier = {peer: (a, b) for peer, (a, b) in layers.items()}
        self._pool = Coordinator(catalogue.pool_model, earlier, time.monotonic(), roster.trainer if layers else "")
        self._members: dict[str, Link] = {}
        self._record_keys: dict[str, str] = {}
        self._clients: set[Link] = set()
        self._trainer: Link | None = None
        self._records = Records(node, self._record_keys.get)
        self._records.keep()
        node.serve(admission.handle)

    def run(self) -> NoReturn:
        pool, saved, served = self._pool, None, False
        while True:
            with self._lock:
                self._admission.reread()
                pool.decide(time.monotonic(), len(self._clients))
                if pool.active != saved:
                    saved, served = dict(pool.active), False
                    self._save_plan()
                if pool.trainer != self._admission.roster.trainer:
                    with self._folder.changing() as roster:
                        roster.trainer = pool.trainer
                if pool.serves and not served:
                    served = True
                    self._note("The pool is ready.")
            self._node.check()
            time.sleep(TICK_S)

    def overview(self) -> dict[str, Any]:
        with self._lock:
            status = self._describe({})
        return views.overview_of(status, self._catalogue.pool_model.info)

    def _describe(self, records: dict[str, Any]) -> Status:
        description = self._catalogue.description
        return views.status_of(self._pool, self._admission.roster, description, len(self._clients), records)

    def _save_plan(self) -> None:
        with self._folder.changing() as roster:
            roster.edition = self._catalogue.description.edition
            roster.layers = {peer: list(span) for peer, span in self._pool.active.items()}
        if parts := [f"{roster.members.get(peer)} {a}-{b - 1}" for peer, (a, b) in self._pool.active.items()]:
            self._note(f"Layers: {', '.join(parts)}.")

    def _forget(self, peer: str) -> None:
        self._pool.lose(peer, -math.inf)
        self._record_keys.pop(peer, None)

    def _join(self, stream: Stream, hello: Hello) -> None:
        peer, pool, left = stream.peer, self._pool, False
        name = self._admission.enrol(peer, hello)
        key = secrets.token_hex(16)
        stream.send(self._admission.welcome(name, key))
        link = Link(stream, silence_s=GRACE_S)
        with self._lock:
            if older := self._members.get(peer):
                older.close()
            self._members[peer], self._record_keys[peer] = link, key
            pool.arrive(peer, time.monotonic())
        self._note(f"{name} has joined.")

        def take(message: Message) -> None:
            nonlocal left
            if self._members.get(peer) is not link or (left := isinstance(message, Leave)):
                raise LinkError("it has left")
            if isinstance(message, Offered):
                pool.offer(peer, message.offer, message.addresses)
            else:
                pool.members[peer].report = expect(message, Report)

        try:
            with contextlib.suppress(PotluckError):
                self._admission.attend(link, hello, lambda: views.orders_for(peer, pool, self._admission.roster), take)
        finally:
            with self._lock:
                if self._members.get(peer) is link:
                    del self._members[peer]
                    pool.lose(peer, -math.inf if left else stream.pulse.heard_at)
                    for_good = left or peer in self._admission.roster.removed
                    self._note(f"{name} has {'left' if for_good else 'gone quiet'}.")

    def _use(self, stream: Stream, hello: Hello) -> None:
        stream.send(self._admission.welcome())
        link = Link(stream)
        claims = False

        def give_back(after_s: float = 0) -> None:
            if self._trainer is link:
                self._trainer = None
                self._pool.release(stream.peer, time.monotonic() + after_s)
                self._pool.decide(time.monotonic(), len(self._clients))

        def take(message: Message) -> None:
            nonlocal claims
            claims = expect(message, Claim).wanted
            if not claims:
                give_back()

        def view() -> Message:
            if claims:
                self._pool.claim(stream.peer)
                self._trainer = link if self._pool.trainer == stream.peer else self._trainer
            return views.route_of(self._pool, self._admission.roster, self._pool.trainer == stream.peer)

        try:
            with self._lock:
                self._clients.add(link)
            with contextlib.suppress(PotluckError):
                self._admission.attend(link, hello, view, take)
        finally:
            with self._lock:
                self._clients.discard(link)
                give_back(GRACE_S)

    def _status(self, stream: Stream, _: Hello) -> None:
        stream.send(self._admission.welcome())
        records = self._records.read()
        with self._lock:
            self._pool.decide(time.monotonic(), len(self._clients))
            status = self._describe(records)
        stream.end_with(status)

    def _relay(self, stream: Stream, hello: Hello) -> None:
        try:
            if not hello.target or hello.target not in self._members:
                raise LinkError("it is not connected to the host")
            onward = self._node.open(hello.target)
        except LinkError as error:
            stream.end_with(Refusal(reason=str(error)[:200]))
            return
        with contextlib.closing(onward):
            stream.send(Done())
            stream.splice(onward)
