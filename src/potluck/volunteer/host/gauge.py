"""The host's uplink, as its transfers have found it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from potluck.units import MIB

_ENOUGH_BYTES = 32 * MIB  # buffers make less look faster than it is


class Gauge:
    """The bytes sent, over the time in which any were being sent."""

    def __init__(self) -> None:
        self._lock, self._active, self._since = threading.Lock(), 0, 0.0
        self._seconds, self._bytes = 0.0, 0
        self.rate: float | None = None

    @contextlib.contextmanager
    def timing(self) -> Iterator[Callable[[int], None]]:
        sent: list[int] = []
        self._change(1, 0)
        try:
            yield sent.append
        finally:
            self._change(-1, sum(sent))

    def _change(self, more: int, size_bytes: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._seconds += (now - self._since) * bool(self._active)
            self._active, self._since, self._bytes = self._active + more, now, self._bytes + size_bytes
            if self._bytes >= _ENOUGH_BYTES and not self._active:
                self.rate, self._seconds, self._bytes = self._bytes / self._seconds, 0.0, 0
