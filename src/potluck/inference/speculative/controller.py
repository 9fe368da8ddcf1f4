"""Choosing how many draft tokens to verify, from measured pass times and acceptance rates."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence

# Rows in a pass. Kernels work on 3 or 16 tokens at a time, so sizes between these cost as much as the next one.
_SIZES = (1, 2, 3, 6, 9, 12, 16, 32, 48, 64)
_REMEMBERED_PASSES = 24
_DECAY = 0.95  # of the counts of expected and accepted tokens, in each pass
_PRIOR_TOKENS = 3.0


class Timing:
    """A cost model: a pass of n rows lasts hypot(reach(n) * reading, n * arithmetic) seconds, as the two overlap.

    `reach` is the weights that n rows read, against those of one row. It is 1 unless the model has experts.
    """

    def __init__(self, reach: Callable[[int], float] = lambda rows: 1.0) -> None:
        self._reach = functools.cache(reach)
        # Rows and seconds are kept divided by the reach, so that one straight line fits their squares.
        self._passes: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_PASSES)
        self._prompt: tuple[float, float] | None = None
        self._reading_s = self._row_s = 0.0

    @property
    def known(self) -> bool:
        return bool(self._passes)

    def seconds(self, rows: int) -> float:
        return math.hypot(self._reach(rows) * self._reading_s, rows * self._row_s)

    def record_prompt(self, rows: int, seconds: float) -> None:
        """Record a prefill, which is the first evidence of what many rows cost."""
        if rows >= 8:
            self._prompt = rows / self._reach(rows), seconds / self._reach(rows)

    def record_pass(self, rows: int, seconds: float) -> None:
        """Record a pass and refit: least squares on relative errors, for seconds squared against rows squared."""
        self._passes.append((rows / self._reach(rows), seconds / self._reach(rows)))
        fastest = min(seconds for _, seconds in self._passes)
        hint = self._prompt or (16, 4 * fastest)
        points = [(rows**2, seconds**2, seconds**-4) for rows, seconds in self._passes]
        points.append((hint[0] ** 2, hint[1] ** 2, 0.2 * hint[1] ** -4))
        points.append((1, fastest**2, 0.05 * fastest**-4))  # keeps the fit sane when all passes are of one size
        total = sum(weight for _, _, weight in points)
        mean_x, mean_y = (sum(point[axis] * point[2] for point in points) / total for axis in (0, 1))
        spread = sum(weight * (x - mean_x) ** 2 for x, _, weight in points)
        slope = sum(weight * (x - mean_x) * (y - mean_y) for x, y, weight in points) / spread
        slope = max(slope, mean_y / 200**2)
        self._row_s = math.sqrt(slope)
        self._reading_s = math.sqrt(max(mean_y - slope * mean_x, mean_y / 100))


class DraftController(Timing):
    """The cost of the target model's passes, and the acceptance rate of the drafts that they have verified."""

    def __init__(self, most_rows: int, reach: Callable[[int], float] = lambda rows: 1.0) -> None:
        super().__init__(reach)
        self._sizes = [size for size in _SIZES if size <= most_rows]
        self.most_nodes = self._sizes[-1] - 1
        self._expected = self._accepted = 0.0

    @property
    def calibration(self) -> float:
        return (self._accepted + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)

    def choose(self, path_probs: Sequence[float], spent_s: float) -> tuple[int, float]:
        """How many of a tree's nodes to verify, likeliest first, and the tokens a second to expect."""
        tokens = list(itertools.accumulate(path_probs, initial=1.0))
        sizes = {min(size, len(tokens)) for size in self._sizes}
        rate, size = max((tokens[size - 1] / (self.seconds(size) + spent_s), size) for size in sizes)
        return size - 1, rate

    def record_acceptance(self, expected: float, accepted: int) -> None:
        self._expected = self._expected * _DECAY + expected
        self._accepted = self._accepted * _DECAY + accepted
