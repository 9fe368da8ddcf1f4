"""A priority semaphore for the host's uploads."""

import contextlib
import itertools
import threading
from collections.abc import Iterator


class UploadQueue:
    """The lowest rank goes first. A volunteer that is behind needs several files, and would starve in a FIFO."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._changed = threading.Condition()
        self._order = itertools.count()
        self._waiting: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def taking(self, rank: int) -> Iterator[None]:
        with self._changed:
            ticket = rank, next(self._order)
            self._waiting.add(ticket)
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
