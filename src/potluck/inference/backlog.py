"""Work that makes later passes faster, and is too long to do before the first: it takes turns with them."""

import time
from collections import deque
from collections.abc import Callable, Iterable

Job = Callable[[Callable[[], bool]], bool]  # works until it is told that its time is up, and says if it is finished
_LEAST_TURN_S = 1.0


class Backlog:
    """A turn is as long as the pass before it. That limits the loss to an answer that ends too soon to gain."""

    def __init__(self, jobs: Iterable[Job] = ()) -> None:
        self._jobs = deque(jobs)

    def take_turn(self, pass_s: float) -> None:
        end = time.perf_counter() + max(pass_s, _LEAST_TURN_S)
        while self._jobs and self._jobs[0](lambda: time.perf_counter() >= end):
            self._jobs.popleft()
