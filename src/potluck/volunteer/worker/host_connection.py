"""A volunteer's view of the run, which its host keeps up to date, and the condition that its threads wait on."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from potluck.net.membership.attendance import Attendance
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import expect
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError
from potluck.net.transport.stream import start_thread
from potluck.volunteer.messages import News, Seeding
from potluck.volunteer.transfer import open_link

_TICK_S, _RETRY_S = 0.5, 1.0
_Result = TypeVar("_Result")


class Ended(Exception):
    """The run has ended, or this volunteer is leaving."""


class HostConnection(Attendance):
    """A seeder gives its `addresses` to the host, and to the DHT, where release 0.1.0 looks for them."""

    def __init__(self, dialer: Dialer, name: str, addresses: Sequence[str], note: Callable[[str], None]) -> None:
        super().__init__(dialer, name, note)
        self._addresses = addresses
        self._changed = threading.Condition()
        self._failure: list[Exception] = []
        self._seeding: Seeding | None = None
        self.news = expect(self.link.inbox.get().message, News)
        self.start(partial(self.keep, self._listen))

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on a thread, whose failure is raised wherever the volunteer next waits."""
        start_thread(work, self._fail)

    def seed(self, members: int = 0) -> None:
        """Tell the others that this volunteer now serves files, and has room to merge for so many."""
        self._seeding = Seeding(addresses=tuple(self._addresses), members=members)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def check(self) -> None:
        if self.news.ended or self.leaving:
            raise Ended
        if self._failure:
            raise self._failure[0]

    def wait(self, condition: Callable[[], Any], timeout_s: float | None = None) -> None:
        self.pause(condition, timeout_s)
        self.check()

    def pause(self, condition: Callable[[], Any], timeout_s: float | None) -> None:
        """As `wait`, for a thread that has nobody to raise to."""
        with self._changed:
            self._changed.wait_for(lambda: self.news.ended or self._failure or condition(), timeout_s)

    def persist(self, attempt: Callable[[], _Result]) -> _Result:
        """Retry `attempt` until its link holds."""
        while True:
            try:
                return attempt()
            except LinkError:
                self.wait(lambda: False, _RETRY_S)

    def asking(self, purpose: str) -> contextlib.closing[Link]:
        return contextlib.closing(open_link(self.dialer.open(purpose)))

    def close(self) -> None:
        self.leave()
        self.records.close()

    def _fail(self, error: Exception) -> None:
        self._failure.append(error)
        self.wake()

    def _listen(self) -> None:
        is_seeding = False
        while not self.news.ended:
            if self._seeding:
                self.announce([self.news.direct, *self._addresses])
                if not is_seeding:
                    self.link.send(self._seeding)
                    is_seeding = True
            if envelope := self.link.inbox.poll(_TICK_S):
                self.news = expect(envelope.message, News)
                self.wake()
            self.dialer.node.daemon.check()
