"""The one thread that computes. Each thread that did would have its own thread pool, and they would contend."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from potluck.backends.cpu.jit import rest_threads

HUNG_S = 60.0
_Result = TypeVar("_Result")


class Worker:
    """A queue of jobs. The thread that creates it must be the one that calls `run`."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | Exception] = queue.SimpleQueue()
        self._thread = threading.get_ident()
        self._busy = False
        self._last_seen = 0.0, time.monotonic()  # the thread's processor time, and since when it has been that

    def is_hung(self) -> bool:
        """Whether a job has used no processor time for long, as with a dead disk. Only Linux can tell."""
        now = time.monotonic()
        timed = self._busy and hasattr(time, "pthread_getcpuclockid")
        used = time.clock_gettime(time.pthread_getcpuclockid(self._thread)) if timed else now
        if used != self._last_seen[0]:
            self._last_seen = used, now
        return now - self._last_seen[1] > HUNG_S

    def call(self, job: Callable[[], _Result]) -> _Result:
        """Run a job from another thread, and wait for its result. Jobs run in the order in which they come."""
        result = Future[_Result]()
        self._jobs.put((job, result))
        return result.result()

    def fail(self, error: Exception) -> None:
        """Make `run` raise this."""
        self._jobs.put(error)

    def run(self) -> NoReturn:
        while True:
            entry = self._jobs.get()
            if isinstance(entry, Exception):
                raise entry
            self._busy = True
            try:
                entry[1].set_result(entry[0]())
            except Exception as error:
                entry[1].set_exception(error)
            self._busy = False
            del entry  # so that its tensors are not held while idle
            if self._jobs.empty():
                rest_threads()
