"""One training step on a pipeline: its gradients, with loss scaling for float16, and then the optimiser's update."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from potluck.data.examples import Example
from potluck.training.backprop.objective import count_terms
from potluck.training.backprop.parameters import Flat
from potluck.training.backprop.pipeline import TrainingPipeline
from potluck.training.dpo import Dpo
from potluck.training.optim.optimizers import MUON_MOMENTUM, Update, clip_scale
from potluck.training.options import Options

_LOSS_SCALE = 2.0**14
_GROWTH_INTERVAL = 200
_EVAL_EXAMPLES = 256


class Learner:
    def __init__(self, pipeline: TrainingPipeline, options: Options) -> None:
        self.pipeline, self._options = pipeline, options
        self.layout = pipeline.layout
        self.loss_scale = self.trial_scale = _LOSS_SCALE if pipeline.needs_loss_scaling else 1.0
        self.figures: dict[str, float] = {}  # that the objective adds to the last loss
        self._objective = Dpo(options.dpo_beta) if options.dpo else None

    def learn(self, examples: Sequence[Example], number: int) -> tuple[float, float]:
        """The mean loss and the gradient's norm. The pipeline now holds the gradient times `trial_scale`."""
        count = count_terms(examples, self._objective)
        seed = None if self._objective else f"{self._options.seed} {number}"  # DPO's reference had no dropout
        self.trial_scale = self.loss_scale
        while True:
            loss = self.pipeline.learn(examples, self.trial_scale / count, seed, self._objective) / count
            norm = math.sqrt(self.pipeline.squared_norm()) / self.trial_scale
            if math.isfinite(norm) or self.trial_scale <= 1 or not math.isfinite(loss):
                self.figures = self._objective.take_figures() if self._objective else {}
                return loss, norm
            self.trial_scale /= 2  # float16 overflowed: the same step again

    def apply(self, done: int, rate: float, norm: float, momentum: float = MUON_MOMENTUM) -> None:
        """Clip the gradients and update the weights. `done` counts this step."""
        scale = clip_scale(norm, self._options.clip) / self.trial_scale
        self.pipeline.update(Update(done, rate, scale, self._options.weight_decay, momentum))
        self.loss_scale = self.trial_scale
        if self.pipeline.needs_loss_scaling and done % _GROWTH_INTERVAL == 0:
            self.loss_scale *= 2

    def parameters(self, write: bool = False, only: Collection[str] | None = None) -> Iterator[Flat]:
        """The trained weights, a pool's too, in no set order. Take them all. With `write`, changes to them are kept."""
        return self.pipeline.masters(write, only)

    def freeze(self, names: Collection[str]) -> None:
        """Give these unpaged parameters no gradient."""
        self.pipeline.freeze(names)

    def mean_loss(self, examples: Iterable[Example]) -> float:
        total, count, left = 0.0, 0, iter(examples)
        while part := list(itertools.islice(left, _EVAL_EXAMPLES)):
            total += self.pipeline.loss(part, self._objective)
            count += count_terms(part, self._objective)
        self.figures = self._objective.take_figures() if self._objective else {}
        return total / count
