"""What every host does with a stream that arrives: admit it or refuse it, and serve the model's files."""

import hmac
import threading
import time
from collections.abc import Callable, Mapping

from potluck.errors import PotluckError
from potluck.net.membership import messages
from potluck.net.membership.catalogue import HASHING_THREADS, Catalogue
from potluck.net.membership.messages import CHUNK_BYTES, Hello, Refusal, Welcome
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.link import Inbox, Link
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.stream import Stream
from potluck.units import MIB

TICK_S = 0.1
_STREAMS_A_MEMBER, _MOST_FROM_ONE = 8, 128
_CHUNKS_SENT = 12  # at once
SERVING_BYTES = (_CHUNKS_SENT + HASHING_THREADS) * CHUNK_BYTES
Handler = Callable[[Stream, Hello], None]


class Admission:
    """Routes streams to `handlers` by `Hello.purpose`. `removed` is called, under the lock, for a removed member."""

    def __init__(
        self,
        folder: HostFolder,
        catalogue: Catalogue,
        most_members: int,
        handlers: Mapping[str, Handler],
        removed: Callable[[str], None],
        note: Callable[[str], None],
    ) -> None:
        self.roster = folder.read()
        self.lock = threading.RLock()
        self._folder, self._catalogue, self._most, self._removed = folder, catalogue, most_members, removed
        self.handlers = {"files": self._files, **handlers}
        self._note = note
        self._admitted: dict[Stream, Hello] = {}
        self._sending, self._hashing = threading.Semaphore(_CHUNKS_SENT), threading.Lock()

    def reread(self) -> None:
        """Reload the roster, which `potluck members` may have changed. The caller holds the lock."""
        before, self.roster = self.roster, self._folder.read()
        if before == self.roster:
            return
        for peer in before.members.keys() - self.roster.members.keys():
            self._removed(peer)
            self._note(f"{before.members[peer]} was removed.")
        for stream, hello in self._admitted.items():
            if hello.purpose not in ("join", "use") and self.objection(stream.peer, hello):  # those are told why
                stream.close()

    def objection(self, peer: str, hello: Hello) -> Refusal | None:
        """The reason to refuse a peer, if any. Members are known by identity, so a new secret leaves them in."""
        if peer in self.roster.removed:
            return Refusal(reason="the host has removed this member.", kind="mistake")
        if peer in self.roster.members or hmac.compare_digest(hello.secret, self.roster.secret):
            return None
        return Refusal(reason="this invite is outdated or wrong. Ask the host for the present one.", kind="mistake")

    def handle(self, stream: Stream, hello: Message) -> None:
        if not isinstance(hello, Hello) or hello.purpose not in self.handlers:
            return None
        with self.lock:
            self.reread()
            refusal = self.objection(stream.peer, hello)
            others = {one.peer for one, own in self._admitted.items() if own.purpose == "join"} - {stream.peer}
            if hello.purpose == "join" and len(others) >= self._most:
                refusal = refusal or Refusal(reason=f"the host is full, with {self._most} members.", kind="failure")
            own = sum(one.peer == stream.peer for one in self._admitted)
            if len(self._admitted) >= _STREAMS_A_MEMBER * self._most or own >= _MOST_FROM_ONE:
                refusal = refusal or Refusal(reason="it is too busy")
            if not refusal:
                self._admitted[stream] = hello
        if refusal:
            return stream.end_with(refusal)
        try:
            self.handlers[hello.purpose](stream, hello)
        finally:
            with self.lock:
                del self._admitted[stream]

    def enrol(self, peer: str, hello: Hello) -> str:
        with self.lock:
            with self._folder.changing() as roster:
                name = roster.enrol(peer, hello.name)
            self.reread()
        return name

    def welcome(self, name: str = "", record_key: str | None = None) -> Welcome:
        return Welcome(description=self._catalogue.description, time=time.time(), name=name, record_key=record_key)

    def attend(self, link: Link, hello: Hello, view: Callable[[], Message], take: Callable[[Message], None]) -> None:
        """Until the link ends, pass its messages to `take`, and send `view()` whenever that changes."""
        told = None
        while True:
            envelope = link.inbox.poll(TICK_S)
            with self.lock:
                if not (refusal := self.objection(link.stream.peer, hello)) and envelope:
                    take(envelope.message)
                news = refusal or view()
            if isinstance(news, Refusal):
                return link.end_with(news)
            if news != told:
                link.send(news)
                told = news

    def _files(self, stream: Stream, hello: Hello) -> None:
        if hello.edition not in (None, self._catalogue.description.edition):
            return stream.end_with(Refusal(reason="it has restarted with another model"))
        stream.send(messages.Done())
        link = Link(stream, Inbox(MIB), payload_bytes=MIB)
        try:
            while True:
                match link.inbox.get().message:
                    case messages.Echo():
                        link.send(messages.Done())
                    case messages.AskHashes(file=file, chunks=chunks):
                        with self._hashing:
                            digests = self._catalogue.hashes(file, chunks)
                        link.send(messages.Hashes(digests=digests))
                    case messages.AskChunk(file=file, chunk=chunk):
                        with self._sending:
                            link.send(messages.Piece(), self._catalogue.chunk(file, chunk))
                    case _:
                        raise ProtocolError("it sent a message out of turn")
        except LinkError:
            raise
        except PotluckError as error:
            self._note(f"Cannot serve the model's files: {error}")
            link.end_with(Refusal(reason=f"the host cannot read the model ({error})"))
        finally:
            self._catalogue.save_hashes()
