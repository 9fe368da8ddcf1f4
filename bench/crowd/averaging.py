"""The yardstick: machines that average their gradients at every step, which is one machine with a larger batch."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bench.crowd.setting import BATCH, STEPS, WARMUP, Setting, model_for
from bench.crowd.tiny_llama import Corpus
from potluck.training.optim.optimizers import rate_factor


class Recipe(NamedTuple):
    rate: float
    momentum: float  # Muon's
    schedule: str
    warmup: float = WARMUP

    def rates(self, steps: int) -> list[float]:
        return [self.rate * rate_factor(self.schedule, step, int(self.warmup * steps), steps) for step in range(steps)]


# The best of those tried for each number of machines, on seed 0.
RECIPES = {
    1: Recipe(0.03, 0.8, "linear"),
    2: Recipe(0.02, 0.8, "linear"),
    4: Recipe(0.03, 0.8, "linear"),
    8: Recipe(0.03, 0.8, "linear"),
    16: Recipe(0.03, 0.9, "linear"),
    64: Recipe(0.03, 0.9, "linear"),
    200: Recipe(0.04, 0.95, "linear", 0.14),
}
WIDE_RECIPES = {1: Recipe(0.02, 0.8, "linear"), 8: Recipe(0.02, 0.8, "linear"), 64: Recipe(0.03, 0.9, "linear")}
SLICES_RECIPE = Recipe(0.03, 0.7, "linear")


def averaged_loss(
    corpus: Corpus, seed: int, machines: int, recipe: Recipe, steps: int = STEPS, is_wide: bool = False
) -> float:
    model = model_for(corpus, is_wide)
    state = model.state(seed)
    model.train(state, corpus.draws(0, machines * BATCH * steps), recipe.rates(steps), 0, momentum=recipe.momentum)
    return model.loss(state[0], corpus.held_out)


def averaged_slices_loss(setting: Setting, recipe: Recipe) -> float:
    """What slices can hope for: each one's trainers average at every step, and nothing is late or rounded."""
    model, trainers = setting.model, Counter(tuple(ranges or ()) for ranges in setting.slices)
    state, drawn = model.state(setting.seed), 0
    for step, rate in enumerate(recipe.rates(setting.steps)):
        for names, count in trainers.items():
            examples = setting.corpus.draws(drawn, count * setting.batch)
            model.train(state, examples, [rate], step, names, recipe.momentum)
            drawn += len(examples)
    return model.loss(state[0], setting.corpus.held_out)


def worth(loss: float, losses: Mapping[int, float]) -> float:
    """The machines that reach this loss, interpolated in their logarithm between those whose `losses` are known."""
    machines = sorted(losses, key=losses.__getitem__)
    return math.exp(np.interp(loss, [losses[count] for count in machines], np.log(machines)))
