"""Who gets the host's uplink next."""

import contextlib
import itertools
import threading
from collections.abc import Iterator


class UploadQueue:
    """The lowest rank goes first. One who is behind needs several files, and would never catch up in a queue."""

    def __init__(self, slots: int) -> None:
        self._free, self._changed, self._order = slots, threading.Condition(), itertools.count()
        self._waiting: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def taking(self, rank: int) -> Iterator[None]:
        with self._changed:
            self._waiting.add(ticket := (rank, next(self._order)))
            self._changed.wait_for(lambda: self._free and ticket == min(self._waiting))
            self._waiting.remove(ticket)
            self._free -= 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += 1
                self._changed.notify_all()
