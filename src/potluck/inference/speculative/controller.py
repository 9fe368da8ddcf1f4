"""A step's token budget: the nodes to verify and the prompt tokens to read, from pass times and acceptance rates."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from potluck.inference.speculative.tree import Tree
from potluck.units import round_up

# Rows in a pass. Kernels work on 3 or 16 tokens at a time, so sizes between these cost as much as the next one.
_SIZES = (1, 2, 3, 6, 9, 12, 16, 32, 48, 64)
_PANEL = 16
_STRETCH = 4  # the arithmetic of a pass with prompts may last this many times the answers' own pass
_UNNOTICED_S = 0.25  # or this long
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
        self._reading_s = self._row_s = self._least_row_s = 0.0

    @property
    def known(self) -> bool:
        return bool(self._passes)

    def seconds(self, rows: int) -> float:
        return math.hypot(self._reach(rows) * self._reading_s, rows * self._row_s)

    def record_prompt(self, rows: int, seconds: float) -> None:
        """Record a prefill, which is the first evidence of what many rows cost."""
        if rows >= 8:
            self._prompt = rows / self._reach(rows), seconds / self._reach(rows)
        if rows >= _PANEL:
            self._least_row_s = min(self._least_row_s or math.inf, seconds / rows)

    def record_pass(self, rows: int, seconds: float) -> None:
        """Record a pass and refit: least squares on relative errors, for seconds squared against rows squared."""
        rows = _padded(rows)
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
        self.most_rows = most_rows
        self._expected = self._accepted = 0.0

    @property
    def calibration(self) -> float:
        return (self._accepted + _PRIOR_TOKENS) / (self._expected + _PRIOR_TOKENS)

    def record_acceptance(self, expected: float, accepted: int) -> None:
        self._expected = self._expected * _DECAY + expected
        self._accepted = self._accepted * _DECAY + accepted

    def prompt_rows(self, taken_rows: int, most_rows: int) -> int:
        """The tokens of prompts that a pass of at most `most_rows` should add to the answers' rows.

        There are none until the answers' own time is known. A mixture's chunk reads nearly all the experts, so it must
        be long enough to pay for those. Nor does a chunk shrink as its context grows, since each one reads that again.
        """
        if not self.known:
            return 0
        plain_s = max(self.seconds(taken_rows), self._reach(most_rows) * self._reading_s)
        step_s = max(_STRETCH * plain_s, _UNNOTICED_S)
        rows = min(int(step_s / (self._least_row_s or self._row_s)), most_rows) // _PANEL * _PANEL
        return max(rows, _padded(taken_rows + _PANEL // 2)) - taken_rows


@dataclass(frozen=True)
class DraftBudget:
    """A pass's room for drafts, beside the `rows` that its decoding `sequences` have already."""

    controller: DraftController
    sequences: int = 1
    rows: int = 1
    prompts: int = 0  # each may end in this pass, and so need logits

    @property
    def most_nodes(self) -> int:
        return max(self._sizes(), default=self.rows) - self.rows

    def choose(self, trees: Sequence[Tree], spent_s: float) -> tuple[list[tuple[int, int]], float]:
        """The nodes to verify, each as its tree's number and its own, and the tokens a second to expect.

        A node adds its path's probability to the expected tokens, so the likeliest come first, whatever their tree.
        """
        ranked = sorted(
            (-node.path_prob, place, index) for place, tree in enumerate(trees) for index, node in enumerate(tree.nodes)
        )
        tokens = list(itertools.accumulate((-entry[0] for entry in ranked), initial=float(self.sequences)))
        counts = {0, *(min(size - self.rows, len(ranked)) for size in self._sizes())}
        seconds = {count: self.controller.seconds(_padded(self.rows + count)) + spent_s for count in counts}
        rate, count = max((tokens[count] / seconds[count], count) for count in counts)
        return [(place, index) for _, place, index in ranked[:count]], rate

    def checking_s(self, nodes: int, more: int) -> float:
        """What `more` nodes would add to a pass that verifies `nodes`."""
        return self.controller.seconds(self.rows + nodes + more) - self.controller.seconds(self.rows + nodes)

    def _sizes(self) -> list[int]:
        return [size for size in _SIZES if self.rows < size <= self.controller.most_rows - self.prompts]


def _padded(rows: int) -> int:
    """The rows that a pass pays for."""
    return rows if rows <= _PANEL else round_up(rows, _PANEL)
