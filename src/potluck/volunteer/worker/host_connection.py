"""A volunteer's control link to the host, which reconnects when lost, and the condition that its threads wait on."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Leave, Welcome, expect
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError
from potluck.net.transport.records import LIFE_S, Records
from potluck.volunteer.messages import News, Seeding
from potluck.volunteer.transfer import open_link

_TICK_S, _RETRY_S = 0.5, 1.0
_Result = TypeVar("_Result")


class Ended(Exception):
    """The run has ended, or this volunteer is leaving."""


class HostConnection:
    """With `addresses` it tells the others, through the DHT, that it passes files on."""

    def __init__(self, dialer: Dialer, name: str, addresses: Sequence[str], note: Callable[[str], None]) -> None:
        self.dialer, self._name, self._addresses, self._note = dialer, name, addresses, note
        self._changed = threading.Condition()
        self._failure: list[Exception] = []
        self._leaving = False
        self._record_key: str | None = None
        self.records = Records(dialer.node, lambda _: self._record_key)
        stream, welcome = dialer.dial_first("join", name=name)
        self.name, self._link = welcome.name, Link(stream)
        self.news = expect(self._link.inbox.get().message, News)
        self._enter(welcome)
        self.start(self._stay)

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on a thread, whose failure is raised wherever the volunteer next waits."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._failure.append(error)
            self.wake()

        threading.Thread(target=guarded, daemon=True).start()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def check(self) -> None:
        if self.news.ended or self._leaving:
            raise Ended
        if self._failure:
            raise self._failure[0]

    def wait(self, condition: Callable[[], Any], timeout_s: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.news.ended or self._failure or condition(), timeout_s)
        self.check()

    def persist(self, attempt: Callable[[], _Result]) -> _Result:
        """Retry `attempt` until its link holds."""
        while True:
            try:
                return attempt()
            except LinkError:
                self.wait(lambda: False, _RETRY_S)

    @contextlib.contextmanager
    def asking(self, purpose: str) -> Iterator[Link]:
        with contextlib.closing(open_link(self.dialer.open(purpose))) as link:
            yield link

    def close(self) -> None:
        """Tell the host, so that this volunteer's data is dealt again at once."""
        self._leaving = True
        self._link.end_with(Leave(), wait_s=0.3)
        self.records.close()

    def _enter(self, welcome: Welcome) -> None:
        self._record_key, self._skew_s = welcome.record_key, welcome.time - time.time()
        self.records.join(self.dialer.invite.identity)

    def _stay(self) -> None:
        while not self.news.ended:
            try:
                with contextlib.closing(self._link):
                    self._listen()
            except LinkError as error:
                if self._leaving:
                    return
                self._note(f"Lost the host ({error}). Waiting for it to come back.")
                stream, welcome = self.dialer.redial("join", name=self._name)
                self._link = Link(stream)
                self._enter(welcome)
                self._note("Joined again.")

    def _listen(self) -> None:
        announced, announced_at = None, 0.0
        while not self.news.ended:
            if self._addresses and (announced != self.news.direct or time.monotonic() > announced_at + LIFE_S / 3):
                self.records.announce([self.news.direct, *self._addresses], time.time() + self._skew_s)
                if announced is None:
                    self._link.send(Seeding())
                announced, announced_at = self.news.direct, time.monotonic()
            if envelope := self._link.inbox.poll(_TICK_S):
                self.news = expect(envelope.message, News)
                self.wake()
            self.dialer.node.check()
