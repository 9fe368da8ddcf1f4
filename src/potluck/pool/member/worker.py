"""The one thread that computes. Each thread that did would keep its own team of helpers, and they would fight."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from potluck.kernels.jit import rest_threads

_Result = TypeVar("_Result")


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | Exception] = queue.SimpleQueue()

    def call(self, job: Callable[[], _Result]) -> _Result:
        """From another thread. Jobs run in the order in which they come."""
        self._jobs.put((job, result := Future[_Result]()))
        return result.result()

    def fail(self, error: Exception) -> None:
        """Make `run` raise this."""
        self._jobs.put(error)

    def run(self) -> NoReturn:
        while True:
            if isinstance(entry := self._jobs.get(), Exception):
                raise entry
            try:
                entry[1].set_result(entry[0]())
            except Exception as error:
                entry[1].set_exception(error)
            del entry
            if self._jobs.empty():
                rest_threads()
