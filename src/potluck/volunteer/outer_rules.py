"""DiLoCo's outer optimiser, as pure functions: its momentum, its step, and when a step is undone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

from potluck.volunteer.weighting import Cover

_FIRST_MEMORY, _MOST_MEMORY = 3.0, 20.0  # of the momentum, in cycles
_MEMORY_FACTOR, _FEWEST_CYCLES = 1.3, 3
_RISING, _FADING = 0.6, 0.12  # the shares of the run over which that memory grows, and its momentum term fades out
_MOST_TRUST, _CROWD_POWER, _AGAINST = 1.35, 0.25, 0.5  # of that term
_AT_THE_ENDS = 0.5
_SLICE_POWER = 2 / 3
_UNDO_FACTOR, _UNDO_MARGIN = 1.1, 0.1


class OuterRule(Protocol):
    def step(self, name: str, mean: torch.Tensor, velocity: torch.Tensor, cover: Cover) -> torch.Tensor:
        """The change of some values, from the mean of the updates that have them. Both tensors change in place."""


@dataclass(frozen=True)
class DampedNesterov:
    """Nesterov's step with only a part of its momentum term, as late results make the whole of it oscillate."""

    momentum: float
    fade: float = 1.0  # a run that ended on a full step of momentum would end on its overshoot
    shares: Mapping[str, float] = field(default_factory=dict)  # by parameter, from `momentum_share`

    @classmethod
    def for_cycle(cls, done: float, cycles: float, shares: Mapping[str, float]) -> "DampedNesterov":
        """The memory grows to about the root of the run's length, as a short run could not undo an overshoot."""
        most = min(_MOST_MEMORY, max(1.0, _MEMORY_FACTOR * math.sqrt(max(0, cycles - _FEWEST_CYCLES))))
        first = min(_FIRST_MEMORY, most)
        risen = min(1.0, done / (_RISING * max(1, cycles - 1)))
        fade = min(1.0, (cycles - done) / (_FADING * cycles))
        return cls(1 - 1 / (first + (most - first) * risen), fade, shares)

    def step(self, name: str, mean: torch.Tensor, velocity: torch.Tensor, cover: Cover) -> torch.Tensor:
        mean.mul_(slice_factor(cover))
        velocity.mul_(self.momentum).add_(mean)
        # The mean of more updates is less noisy, and can be followed further. A lone update is taken as it is.
        trust = _MOST_TRUST * (1 - cover.equal_updates**-_CROWD_POWER) / (1 + cover.late)
        ahead = torch.where(velocity * mean > 0, velocity, _AGAINST * velocity)
        return mean.add_(ahead, alpha=self.fade * self.shares.get(name, 1.0) * trust * self.momentum)


@dataclass(frozen=True)
class Nesterov:
    """The rule of potluck 0.1.0, with which the runs that it began go on."""

    momentum: float

    @classmethod
    def for_round(cls, done: int, rounds: int) -> "Nesterov":
        peak = max(0.0, min(0.8, 1 - 3.1 / math.sqrt(max(1, rounds))))
        return cls(peak * (1 + min(1.0, done / max(1, rounds - 1))) / 2)

    def step(self, name: str, mean: torch.Tensor, velocity: torch.Tensor, cover: Cover) -> torch.Tensor:
        momentum = self.momentum / (1 + cover.late)  # it overshoots on updates that have not seen its last steps
        velocity.mul_(momentum).add_(mean)
        return mean.add_(velocity, alpha=momentum)


def momentum_share(is_matrix: bool, is_in_layer: bool) -> float:
    """Norms and biases drift steadily, which momentum would only blow up. The embedding and the head do so less."""
    if not is_matrix:
        return 0.0
    return 1.0 if is_in_layer else _AT_THE_ENDS


def slice_factor(cover: Cover) -> float:
    """Every slice corrects the same errors as if the others stood still, so in full they would overshoot together."""
    return cover.share**_SLICE_POWER


def is_much_worse(loss: float, before: float) -> bool:
    """Whether a round that took the held-out loss from `before` to `loss` is undone."""
    return not loss <= before * _UNDO_FACTOR + _UNDO_MARGIN  # true of NaN too
