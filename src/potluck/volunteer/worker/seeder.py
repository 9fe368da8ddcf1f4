"""A seeder: it serves bases and merged updates to other volunteers, which spares the host's uplink."""

import contextlib
import hmac
import threading

from potluck.net.membership.messages import Done, Hello, Refusal
from potluck.net.transport.message import Message
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream
from potluck.volunteer.messages import AskBlob
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.transfer import open_link
from potluck.volunteer.worker.fetcher import Fetcher, patience_s
from potluck.volunteer.worker.host_connection import Ended


class Seeder:
    def __init__(self, fetcher: Fetcher, merged_bytes: int, up_rate: float) -> None:
        self._fetcher, self._connection, self._store = fetcher, fetcher.connection, fetcher.store
        self._patience_s = patience_s(merged_bytes)
        self._slots = threading.Semaphore(max(1, Traffic(0, merged_bytes).carried(up_rate)))

    def handle(self, stream: Stream, hello: Message) -> None:
        if not isinstance(hello, Hello) or not hmac.compare_digest(hello.secret, self._connection.dialer.invite.secret):
            return
        if not self._slots.acquire(blocking=False):
            stream.end_with(Refusal(reason="it is busy"))  # 0.1.0 looks for the words of this refusal and the next
            return
        try:
            stream.send(Done())
            link = open_link(stream)
            ask = link.inbox.get(2 * OPEN_S).message
            if isinstance(ask, AskBlob):
                exists = (self._store.folder / ask.name).exists
                with contextlib.suppress(Ended):
                    self._connection.wait(lambda: self._fetcher.version >= ask.version or exists(), self._patience_s)
                if exists():
                    self._store.give(link, ask)
                    link.end_with(Done())
                else:
                    link.end_with(Refusal(reason="it does not have that file"))
        finally:
            self._slots.release()
