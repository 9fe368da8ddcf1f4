"""The host's uplink: its measured bandwidth, and the queue for it."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator

from potluck.units import MIB

_WINDOW_BYTES, _WINDOW_S = 16 * MIB, 2.0  # at least: buffers make less look faster than it is
_IDLE_S, _WINDOWS = 5.0, 256


class UplinkMeter:
    """`rate` is the best recent one, as a slower one may only show a slow volunteer."""

    def __init__(self) -> None:
        self._lock, self._rates = threading.Lock(), deque[float](maxlen=_WINDOWS)
        self._since, self._last, self._bytes = 0.0, -_IDLE_S, 0
        self.rate: float | None = None

    def count(self, size_bytes: int) -> None:
        with self._lock:
            if (now := time.monotonic()) > self._last + _IDLE_S:
                self._since, self._bytes = now, 0
            self._last = now
            self._bytes += size_bytes
            if self._bytes >= _WINDOW_BYTES and now >= self._since + _WINDOW_S:
                self._rates.append(self._bytes / (now - self._since))
                self.rate = max(self._rates)
                self._since, self._bytes = now, 0


class UploadQueue:
    """A semaphore, lowest rank first. A volunteer that is behind needs several files, and would starve in a FIFO."""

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
