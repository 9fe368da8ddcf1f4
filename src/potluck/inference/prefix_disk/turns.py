"""Turns at a pipeline's lock, for a thread that must not hold up its passes."""

import contextlib
import time
from collections.abc import Iterator
from threading import RLock, local

_SHARE = 1 / 16  # of the time that it waited, which is that of the passes
_LONGEST_TURN_S = 0.5


class Turns(local):
    """After a long pass the lock is kept for several blocks, or the thread would fall behind a long prompt.

    Each thread has turns of its own, as one may still be ending when the next begins.
    """

    def __init__(self, lock: RLock) -> None:
        self._lock = lock
        self._ends: float | None = None  # of the present turn

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if self._ends is None:
            asked = time.perf_counter()
            self._lock.acquire()
            now = time.perf_counter()
            self._ends = now + min(_LONGEST_TURN_S, _SHARE * (now - asked))
        try:
            yield
        finally:
            if time.perf_counter() >= self._ends:
                self.end()

    def end(self) -> None:
        if self._ends is not None:
            self._ends = None
            self._lock.release()
