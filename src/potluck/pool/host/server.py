"""The host at work: a thread for each stream, and one that decides."""

import contextlib
import hmac
import math
import secrets
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from potluck.errors import PotluckError
from potluck.net.link import Inbox, Link
from potluck.net.message import LinkError, Message, ProtocolError
from potluck.net.node import Node
from potluck.net.records import Records
from potluck.net.stream import Stream
from potluck.pool.host import views
from potluck.pool.host.catalogue import Catalogue
from potluck.pool.host.coordinator import GRACE_S, Coordinator
from potluck.pool.host.folder import HostFolder
from potluck.pool.messages import (
    AskChunk,
    AskHashes,
    Claim,
    Done,
    Echo,
    Hashes,
    Hello,
    Leave,
    Offered,
    Piece,
    Refusal,
    Report,
    Welcome,
    expect,
)  # fmt: skip
from potluck.units import MIB

_TICK_S = 0.1
_MOST_MEMBERS, _MOST_STREAMS = 64, 512


class Host:
    def __init__(self, node: Node, folder: HostFolder, catalogue: Catalogue, note: Callable[[str], None]) -> None:
        self._node, self._folder, self._catalogue, self._note = node, folder, catalogue, note
        self._roster = roster = folder.read()
        earlier = roster.layers if roster.edition == catalogue.description.edition else {}
        self._pool = Coordinator(catalogue.menu, {peer: (a, b) for peer, (a, b) in earlier.items()}, time.monotonic())
        self._lock = threading.RLock()
        self._members: dict[str, Link] = {}
        self._record_keys: dict[str, str] = {}
        self._clients: set[Link] = set()
        self._trainer: Link | None = None
        self._admitted: dict[Stream, Hello] = {}
        self._records = Records(node, self._record_keys.get)
        self._records.keep()
        node.serve(self._handle)

    def run(self) -> NoReturn:
        pool, kept, served = self._pool, None, False
        while True:
            with self._lock:
                self._reread()
                pool.decide(time.monotonic(), len(self._clients))
                if pool.active != kept:
                    kept, served = dict(pool.active), False
                    self._keep_plan()
                if pool.serves and not served:
                    served = True
                    self._note("The pool is ready.")
            self._node.check()
            time.sleep(_TICK_S)

    def _keep_plan(self) -> None:
        with self._folder.changing() as roster:
            roster.edition = self._catalogue.description.edition
            roster.layers = {peer: list(span) for peer, span in self._pool.active.items()}
        if parts := [f"{roster.members.get(peer)} {a}-{b - 1}" for peer, (a, b) in self._pool.active.items()]:
            self._note(f"Layers: {', '.join(parts)}.")

    def _reread(self) -> None:
        """Follow `potluck members`."""
        before, self._roster = self._roster, self._folder.read()
        for peer in before.members.keys() - self._roster.members.keys():
            self._pool.lose(peer, -math.inf)
            self._record_keys.pop(peer, None)
            self._note(f"{before.members[peer]} was removed.")
        for stream, hello in self._admitted.items() if before != self._roster else ():
            if hello.purpose in ("files", "relay") and self._objection(stream.peer, hello):
                stream.close()

    def _objection(self, peer: str, hello: Hello) -> Refusal | None:
        """Members are known by their identities, so a new secret leaves them in."""
        if peer in self._roster.removed:
            return Refusal(reason="the host has removed this member from the pool.", kind="mistake")
        if peer in self._roster.members or hmac.compare_digest(hello.secret, self._roster.secret):
            return None
        return Refusal(reason="this invite is outdated or wrong. Ask the host for the present one.", kind="mistake")

    def _handle(self, stream: Stream, first: Message) -> None:
        if not isinstance(hello := first, Hello):
            return None
        with self._lock:
            self._reread()
            refusal = self._objection(stream.peer, hello)
            if hello.purpose == "join" and len(self._members) >= _MOST_MEMBERS and stream.peer not in self._members:
                refusal = refusal or Refusal(reason=f"the pool is full, with {_MOST_MEMBERS} members.", kind="failure")
            if len(self._admitted) >= _MOST_STREAMS:
                refusal = refusal or Refusal(reason="it is too busy")
            if not refusal:
                self._admitted[stream] = hello
        if refusal:
            return stream.end_with(refusal)
        try:
            getattr(self, f"_{hello.purpose}")(stream, hello)
        finally:
            with self._lock:
                del self._admitted[stream]

    def _welcome(self, name: str = "", record_key: str | None = None) -> Welcome:
        return Welcome(description=self._catalogue.description, time=time.time(), name=name, record_key=record_key)

    def _attend(self, link: Link, hello: Hello, view: Callable[[], Message], take: Callable[[Message], None]) -> None:
        """Keep a party told of its view of the pool, and take its messages, until its link ends."""
        told = None
        while True:
            letter = link.inbox.poll(_TICK_S)
            with self._lock:
                if not (refusal := self._objection(link.stream.peer, hello)) and letter:
                    take(letter.message)
                news = refusal or view()
            if refusal:
                return link.end_with(refusal)
            if news != told:
                link.send(told := news)

    def _join(self, stream: Stream, hello: Hello) -> None:
        peer, pool, left = stream.peer, self._pool, False
        with self._lock, self._folder.changing() as roster:
            name = roster.enrol(peer, hello.name)
        stream.send(self._welcome(name, key := secrets.token_hex(16)))
        link = Link(stream, silence_s=GRACE_S)
        with self._lock:
            self._reread()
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
                self._attend(link, hello, lambda: views.orders_for(peer, pool, self._roster), take)
        finally:
            with self._lock:
                if self._members.get(peer) is link:
                    del self._members[peer]
                    pool.lose(peer, -math.inf if left else stream.pulse.heard_at)
                    self._note(f"{name} has {'left' if left or peer in self._roster.removed else 'gone quiet'}.")

    def _use(self, stream: Stream, hello: Hello) -> None:
        stream.send(self._welcome())
        link, claims = Link(stream), False

        def give_back() -> None:
            if self._trainer is link:
                self._trainer, self._pool.training = None, False

        def take(message: Message) -> None:
            nonlocal claims
            if not (claims := expect(message, Claim).wanted):
                give_back()

        def view() -> Message:
            if claims and not (self._trainer and self._trainer.stream.peer != stream.peer):
                self._trainer, self._pool.training = link, True
            return views.route_of(self._pool, self._roster, self._trainer is link)

        try:
            with self._lock:
                self._clients.add(link)
            with contextlib.suppress(PotluckError):
                self._attend(link, hello, view, take)
        finally:
            with self._lock:
                self._clients.discard(link)
                give_back()

    def _status(self, stream: Stream, _: Hello) -> None:
        stream.send(self._welcome())
        records = self._records.read()
        with self._lock:
            self._pool.decide(time.monotonic(), len(self._clients))
            status = views.status_of(self._pool, self._roster, self._catalogue.description, len(self._clients), records)
        stream.end_with(status)

    def _files(self, stream: Stream, _: Hello) -> None:
        stream.send(Done())
        link, catalogue = Link(stream, Inbox(MIB), payload_bytes=MIB), self._catalogue
        try:
            while True:
                match link.inbox.get().message:
                    case Echo():
                        link.send(Done())
                    case AskHashes(file=file, chunks=chunks):
                        link.send(Hashes(digests=catalogue.hashes(file, chunks)))
                    case AskChunk(file=file, chunk=chunk):
                        link.send(Piece(), catalogue.chunk(file, chunk))
                    case _:
                        raise ProtocolError("it sent a message out of turn")
        except LinkError:
            raise
        except PotluckError as error:
            self._note(f"Cannot serve the model's files: {error}")
            link.end_with(Refusal(reason=f"the host cannot read the model ({error})"))
        finally:
            catalogue.keep_hashes()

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
