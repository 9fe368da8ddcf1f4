"""A run's length, its rounds and each volunteer's task in them, as `rounds` plans them and `crowd.json` stores them."""

from dataclasses import dataclass

from potluck.volunteer import pacing
from potluck.volunteer.slices import Slice


@dataclass(frozen=True)
class Length:
    """A run's length in steps: of each volunteer, or if `shared` of all together, as with --epochs."""

    steps: int
    shared: bool = False
    sync_every: int | None = None
    fragments: int = 1  # the rounds in a cycle


@dataclass
class Round:
    first: int  # the place of its first step in the run
    steps: int
    stride: int  # how far each step moves that place
    ahead: int  # the steps that may be taken before the previous round's result has come
    started: float
    called: float | None = None
    deadline: float | None = None  # for its call, and then for its close
    longest_s: float = pacing.LONGEST_S
    is_timed: bool = False  # whether it ends by that time, as more steps were wanted than fit
    fragment: int | None = None  # that it merges, or None for the whole model
    is_due: bool = False  # whether it has its updates, or has waited long enough
    patience_s: float = 0.0  # the least time after its call that slow updates get, if it merges the whole model

    @property
    def end(self) -> int:
        return self.first + self.steps * self.stride


@dataclass
class Task:
    """One volunteer's share of a round."""

    id: str
    peer: str
    round: int
    batches: list[int]
    finished: float | None = None  # when its last step was taken
    delivered: float | None = None
    version: int = 0  # of the base that its update is from
    loss: float = 0.0
    slice: Slice | None = None  # that it trains, or None for the whole model
    cut_short: bool = False  # whether it was delivered with steps left, as by a volunteer that is leaving
    fragment: int | None = None  # that its update has, or None for all that it trains
    earlier_steps: int = 0  # of the volunteer's earlier tasks, that its update has too


def may_step(round: int, steps: int, ahead: int, done: int, version: int) -> bool:
    """Whether a volunteer whose base has `version` rounds in it takes another step of this one."""
    return version >= round or (round - version - 1) * steps + done < ahead
