"""How a volunteer's steps differ from one machine's, as pure functions of the crowd's size. Alone, they do not."""

from potluck.training.optim import optimizers

_KEPT = 0.6
_SCHEDULE_POWER = 0.15
_LEAST_MOMENTUM, _MOMENTUM_CYCLES = 0.86, 0.25  # and the share of a cycle that Muon's momentum may remember


def kept_share(volunteers: int) -> float:
    """How much of an update that it has sent a volunteer keeps, as its guess at the result that is on its way.

    All of it would be mostly its own noise, and with none it would learn the same things over again.
    """
    return _in_a_crowd(1.0, _KEPT, volunteers)


def rate_factor(schedule: str, step: int, warmup_steps: int, steps: int, volunteers: int) -> float:
    """The share of the peak rate. It falls later than one machine's, as averaging does some of annealing's work."""
    factor = optimizers.rate_factor(schedule, step, warmup_steps, steps)
    return factor if step < warmup_steps else factor ** _in_a_crowd(1.0, _SCHEDULE_POWER, volunteers)


def muon_momentum(cycle_steps: int, volunteers: int) -> float:
    """It is lower in short cycles, where its lag would make the outer momentum oscillate."""
    fitting = 1 - 1 / (_MOMENTUM_CYCLES * cycle_steps)
    usual = optimizers.MUON_MOMENTUM
    return _in_a_crowd(usual, min(usual, max(_LEAST_MOMENTUM, fitting)), volunteers)


def _in_a_crowd(alone: float, crowded: float, volunteers: int) -> float:
    return alone + (crowded - alone) * (1 - 1 / volunteers)
