"""Passing bases and merged updates on to other volunteers, which spares the host's uplink."""

import contextlib
import hmac
import threading

from potluck.net.membership.messages import Done, Hello, Refusal
from potluck.net.transport.message import Message
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream
from potluck.volunteer.messages import AskBlob
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import open_link
from potluck.volunteer.worker.fetcher import Fetcher, patience_s
from potluck.volunteer.worker.host_connection import Ended, HostConnection


class Seeder:
    def __init__(
        self, connection: HostConnection, store: Store, fetcher: Fetcher, merged_bytes: int, up_rate: float
    ) -> None:
        self._connection, self._store, self._fetcher, self._merged_bytes = connection, store, fetcher, merged_bytes
        self._slots = threading.Semaphore(max(1, Traffic(0, merged_bytes).carried(up_rate)))

    def handle(self, stream: Stream, hello: Message) -> None:
        if not isinstance(hello, Hello) or not hmac.compare_digest(hello.secret, self._connection.dialer.invite.secret):
            return None
        if not self._slots.acquire(blocking=False):
            return stream.end_with(Refusal(reason="it is busy"))
        try:
            stream.send(Done())
            link = open_link(stream)
            if isinstance(ask := link.inbox.get(2 * OPEN_S).message, AskBlob):
                path = self._store.folder / ask.name
                with contextlib.suppress(Ended):
                    patience = patience_s(self._merged_bytes)
                    self._connection.wait(lambda: self._fetcher.version >= ask.version or path.exists(), patience)
                if not path.exists():
                    return link.end_with(Refusal(reason="it does not have that file"))
                self._store.give(link, ask)
                link.end_with(Done())
        finally:
            self._slots.release()
        return None
