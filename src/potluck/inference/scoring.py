"""A text's loss under a model."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from potluck.data.examples import Example
from potluck.errors import StateLostError, UsageError
from potluck.model.forward_batch import ForwardBatch
from potluck.model.pipeline import Pipeline


@dataclass(frozen=True)
class Score:
    loss: float  # the mean, in nats
    perplexity: float
    tokens: int  # those predicted


def score(pipeline: Pipeline, tokens: Iterable[int], seq_len: int, opening: Sequence[int] = ()) -> Score:
    """The loss over disjoint windows. Each starts with `opening`, and all its tokens but the first are predicted."""
    source = iter(tokens)
    windows = iter(lambda: [*opening, *itertools.islice(source, seq_len - len(opening))], [*opening])
    return score_examples(pipeline, (Example.of(window) for window in windows if len(window) > 1))


def score_examples(pipeline: Pipeline, examples: Iterable[Example]) -> Score:
    """The loss over the tokens that training would count."""
    total, count = 0.0, 0
    for example in examples:
        total -= _log_likelihood(pipeline, example)
        count += example.trained_tokens
    if not count:
        raise UsageError("the text has fewer than two tokens, so there is nothing to predict.")
    return Score(total / count, math.exp(total / count), count)


def _log_likelihood(pipeline: Pipeline, example: Example) -> float:
    while True:
        sequence = pipeline.new_sequence()
        try:
            batch = ForwardBatch.text(sequence, 0, len(example))[: len(example.inputs)]
            found = pipeline.log_probabilities(example.inputs.tolist(), batch, example.targets.tolist())
            return float(found.cpu().double().numpy()[example.counted].sum())
        except StateLostError:
            continue
        finally:
            pipeline.free(sequence)
