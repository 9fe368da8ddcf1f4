"""The learning rate of each step."""

import math

SCHEDULES = ("cosine", "linear", "constant")


def rate_factor(schedule: str, step: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate for a step, counted from 0. No step has a rate of zero, which would waste it."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    done = (step - warmup_steps) / (steps - warmup_steps)
    return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[schedule]
