"""How many threads to compute with while weights stream from the disk.

Reading takes processor time too (in the kernel, in a hypervisor, for an encrypted disk). So fewer threads can be
faster, by an amount that only trying shows. Results do not depend on the number.
"""

from collections import deque

_TRIALS = 2
_RETRY_EVERY = 24  # passes


class ThreadChooser:
    def __init__(self, most: int) -> None:
        counts = sorted({most, max(1, most - 1), max(1, most // 2)}, reverse=True)
        self._seconds: dict[int, deque[float]] = {count: deque(maxlen=_TRIALS) for count in counts}
        self._passes = 0

    def choose(self) -> int:
        least_tried = min(self._seconds, key=lambda count: len(self._seconds[count]))
        if len(self._seconds[least_tried]) < _TRIALS:
            return least_tried
        if self._passes % _RETRY_EVERY == 0:
            return list(self._seconds)[self._passes // _RETRY_EVERY % len(self._seconds)]
        return min(self._seconds, key=lambda count: min(self._seconds[count]))

    def record(self, count: int, seconds: float) -> None:
        self._seconds[count].append(seconds)
        self._passes += 1
