"""Judging a fast path on the user's own device: is it right at awkward lengths, and is it faster than the plain one?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

import torch

from potluck.cache import recall, recall_all, store
from potluck.errors import BudgetError, PotluckError, ReadError, first_line
from potluck.units import counted

if TYPE_CHECKING:
    from potluck.backends.accelerator import Accelerator

AWKWARD_LENGTHS = (1, 2, 63, 64, 65)  # around the sizes of kernels' blocks
_KIND = "verdicts"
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

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("wrong", "raised")


class DeviceLostError(PotluckError):
    """A kernel has left its device unusable for the rest of this process."""


def judge(card: "Accelerator", path: str, make_trial: Callable[[], Trial]) -> Verdict:
    """The cached verdict, or a new one. A lack of memory says nothing about the path, so it is raised."""
    key = repr((card.identity, path))
    if record := recall(_KIND, key):
        return Verdict(record["outcome"], record["detail"])
    card.synchronize()  # so that an earlier fault is not blamed on this path
    verdict = run_trial(make_trial, card.synchronize, card.is_full)
    store(_KIND, key, {"device": card.name, "path": path, **asdict(verdict)})
    try:
        card.synchronize()
    except RuntimeError as error:
        raise DeviceLostError(
            f"{card.name} failed in a check of potluck's {path} ({first_line(error)}). Run the command again, which "
            "will do without that, and please report the output of `potluck doctor --check`."
        ) from error
    return verdict


def cached_verdicts() -> dict[tuple[str, str], Verdict]:
    """The latest for each device and path."""
    return {(one["device"], one["path"]): Verdict(one["outcome"], one["detail"]) for one in recall_all(_KIND)}


def run_trial(
    make_trial: Callable[[], Trial], wait: Wait = lambda: None, is_full: Callable[[BaseException], bool] | None = None
) -> Verdict:
    try:
        with torch.inference_mode(False), torch.no_grad():
            return _try(make_trial(), wait)
    except Exception as error:  # a compiler or a driver may raise anything
        if isinstance(error, DeviceLostError | BudgetError | ReadError | MemoryError) or (is_full and is_full(error)):
            raise
        return Verdict("raised", f"{type(error).__name__}: {first_line(error)}")


def _try(trial: Trial, wait: Wait) -> Verdict:
    worst = 0.0
    for length in trial.lengths:
        error = _row_error(trial.fast(length), trial.plain(length))
        if not error <= trial.tolerance:
            return Verdict("wrong", f"an error of {error:.2g} with {counted(length, 'token')}")
        worst = max(worst, error)
    if trial.raced_length is None:
        return Verdict("passed", f"error {worst:.1g}")
    # They take turns, as an idle card raises its clock during the race.
    races = [[_seconds(way, trial.raced_length, wait) for way in (trial.fast, trial.plain)] for _ in range(_RACES)]
    fast_s, plain_s = map(min, zip(*races, strict=True))
    detail = f"error {worst:.1g}, {plain_s / fast_s:.2f} times the plain speed"
    return Verdict("slower" if fast_s > _SLOWER * plain_s else "passed", detail)


def _row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst row's, as a fault at the edge of a block spoils one token only."""
    actual, expected = (part.cpu().float().reshape(len(part), -1) for part in (actual, expected))
    return float((actual - expected).norm(dim=1).max() / expected.norm(dim=1).mean())


def _seconds(way: Callable[[int], torch.Tensor], length: int, wait: Wait) -> float:
    wait()
    start = time.perf_counter()
    way(length)
    wait()
    return time.perf_counter() - start
