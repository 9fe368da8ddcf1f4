"""Replaying a pass as CUDA graphs, which are cut wherever the CPU has work to do."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from potluck.backends.accelerator import Accelerator

Step = Callable[[], object]  # it only queues work on the card, unless it is `OnHost`
_MOST_SHAPES = 16  # the driver keeps a few MiB of VRAM for each, which no tier sees


@dataclass(frozen=True)
class OnHost:
    work: Step

    def __call__(self) -> None:
        self.work()


class Graphs:
    """A shape of pass is captured on its second use: the first compiles its kernels, and may be the only one."""

    def __init__(self, card: Accelerator) -> None:
        self._card = card
        self._captured: dict[Hashable, list[Step]] = {}
        self._uses: Counter[Hashable] = Counter()
        self._memory: Hashable = None

    def run(self, shape: Hashable, memory: Hashable, make_steps: Callable[[], Sequence[Step]]) -> None:
        """`memory` must change whenever anything that the steps read or write has moved."""
        if memory != self._memory:
            self.clear()
            self._memory = memory
        if shape not in self._captured and self._make_room(shape):
            self._captured[shape] = self._capture(make_steps())
        run_all(self._captured.get(shape) or make_steps())
        self._uses[shape] += 1

    def clear(self) -> None:
        self._captured.clear()
        self._uses.clear()

    def _make_room(self, shape: Hashable) -> bool:
        if len(self._captured) == _MOST_SHAPES:
            rarest = min(self._captured, key=self._uses.__getitem__)
            if self._uses[shape] > 2 * self._uses[rarest]:
                del self._captured[rarest]
        return self._uses[shape] > 0 and len(self._captured) < _MOST_SHAPES

    def _capture(self, steps: Sequence[Step]) -> list[Step]:
        captured: list[Step] = []
        for is_on_host, run in itertools.groupby(steps, lambda step: isinstance(step, OnHost)):
            work = partial(run_all, list(run))
            captured.append(work if is_on_host else self._card.capture(work))
        return captured


def run_all(steps: Sequence[Step]) -> None:
    for step in steps:
        step()
