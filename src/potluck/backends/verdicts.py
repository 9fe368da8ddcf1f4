"""Judging a fast path on the user's own device: is it right at awkward lengths, and is it faster than the plain one?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import torch

from potluck.cache import remember
from potluck.errors import first_line

AWKWARD_LENGTHS = (1, 2, 63, 64, 65)  # around the sizes of kernels' blocks
_RACES = 5
_SLOWER = 1.1  # a fast path is dropped if it takes this many times as long, which is beyond the noise of a short race
Wait = Callable[[], None]


@dataclass(frozen=True)
class Trial:
    """Two ways to one result. Each takes a number of tokens, and has the same inputs whenever it is given the same."""

    fast: Callable[[int], torch.Tensor]
    plain: Callable[[int], torch.Tensor]
    tolerance: float  # of any row's error, as a share of the rows' usual norm
    raced_length: int | None = 1  # None if speed is not in question
    lengths: Sequence[int] = AWKWARD_LENGTHS


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "wrong", "slower", "raised"]
    detail: str


def judge(
    identity: str, path: str, make_trial: Callable[[], Trial], wait: Wait, is_full: Callable[[BaseException], bool]
) -> Verdict:
    """The cached verdict, or a new one. A lack of memory says nothing about the path, so it is raised."""

    def run() -> dict[str, str]:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return asdict(_try(make_trial(), wait))
        except Exception as error:  # a compiler or a driver may raise anything
            if is_full(error):
                raise
            return asdict(Verdict("raised", f"{type(error).__name__}: {first_line(error)}"))

    return Verdict(**remember("verdicts", repr((identity, path)), run))


def _try(trial: Trial, wait: Wait) -> Verdict:
    worst = 0.0
    for length in trial.lengths:
        error = _row_error(trial.fast(length), trial.plain(length))
        if not error <= trial.tolerance:
            return Verdict("wrong", f"an error of {error:.2g} with {length} tokens")
        worst = max(worst, error)
    if trial.raced_length is None:
        return Verdict("passed", f"error {worst:.1g}")
    fast_s, plain_s = (_best_seconds(way, trial.raced_length, wait) for way in (trial.fast, trial.plain))
    detail = f"error {worst:.1g}, {plain_s / fast_s:.2f} times the plain speed"
    return Verdict("slower" if fast_s > _SLOWER * plain_s else "passed", detail)


def _row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst row's, as a fault at the edge of a block spoils one token only."""
    actual, expected = (part.cpu().float().reshape(len(part), -1) for part in (actual, expected))
    return float((actual - expected).norm(dim=1).max() / expected.norm(dim=1).mean())


def _best_seconds(way: Callable[[int], torch.Tensor], length: int, wait: Wait) -> float:
    times = []
    for _ in range(_RACES):
        wait()
        start = time.perf_counter()
        way(length)
        wait()
        times.append(time.perf_counter() - start)
    return min(times)
