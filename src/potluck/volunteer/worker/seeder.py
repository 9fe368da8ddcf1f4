"""A seeder: it serves bases and merged updates to other volunteers, which spares the host's uplink."""

import hmac
import threading

from potluck.net.membership.messages import Done, Hello, Refusal
from potluck.net.transport.link import Link
from potluck.net.transport.message import Message
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream
from potluck.volunteer import swarm
from potluck.volunteer.messages import AskBlob, NotYet
from potluck.volunteer.pacing import HOME_UP_RATE
from potluck.volunteer.transfer import open_link
from potluck.volunteer.worker.fetcher import Fetcher

_WAIT_S = 2.0  # for a piece, or for a slot
_STREAMS_A_SLOT = 4
_BUSY, _LACKING = Refusal(reason="it is busy"), Refusal(reason="it does not have that file")  # 0.1.0 reads these words


class Seeder:
    def __init__(self, fetcher: Fetcher, merged_bytes: int, up_rate: float) -> None:
        self._fetcher, self._connection, self._store = fetcher, fetcher.connection, fetcher.store
        self._whole_wait_s = 10 + merged_bytes / HOME_UP_RATE
        self._slots = threading.Semaphore(swarm.slots(up_rate))
        self._streams = threading.Semaphore(_STREAMS_A_SLOT * swarm.slots(max(up_rate, HOME_UP_RATE)))

    def handle(self, stream: Stream, hello: Message) -> None:
        if not isinstance(hello, Hello) or not hmac.compare_digest(hello.secret, self._connection.dialer.invite.secret):
            return
        if not self._streams.acquire(blocking=False):
            stream.end_with(_BUSY)
            return
        try:
            stream.send(Done())
            link = open_link(stream)
            ask = link.inbox.get(2 * OPEN_S).message
            if isinstance(ask, AskBlob):
                link.end_with(self._answer(link, ask))
        finally:
            self._streams.release()

    def _answer(self, link: Link, ask: AskBlob) -> Message:
        """Send what is asked for, and return the last message. Release 0.1.0 asks for whole files, and only once."""

        def is_coming() -> bool:
            return ask.patient and self._fetcher.version < ask.version

        wait_s = _WAIT_S if ask.end else self._whole_wait_s
        self._connection.pause(lambda: not is_coming() or self._store.can_give(ask), wait_s)
        may_come = is_coming()  # before looking, as it may come in between
        if not self._store.can_give(ask):
            return NotYet() if ask.end and may_come else _LACKING
        if not self._slots.acquire(timeout=_WAIT_S):
            return NotYet() if ask.end else _BUSY
        try:
            self._store.give(link, ask)
        finally:
            self._slots.release()
        return Done()
