"""A text's loss under a model."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from potluck.errors import StateLostError, UsageError
from potluck.model.chain import Chain
from potluck.model.step import Step


@dataclass(frozen=True)
class Score:
    loss: float  # the mean, in nats
    perplexity: float
    tokens: int  # those predicted


def score(chain: Chain, tokens: Iterable[int], seq_len: int, opening: Sequence[int] = ()) -> Score:
    """Over windows that do not overlap. Each starts with `opening`, and all its tokens but the first are predicted."""
    total, count, source = 0.0, 0, iter(tokens)
    while len(window := [*opening, *itertools.islice(source, seq_len - len(opening))]) > max(1, len(opening)):
        total -= _log_likelihood(chain, window)
        count += len(window) - 1
    if not count:
        raise UsageError("the text has fewer than two tokens, so there is nothing to predict.")
    return Score(total / count, math.exp(total / count), count)


def _log_likelihood(chain: Chain, window: list[int]) -> float:
    while True:
        sequence = chain.new_sequence()
        try:
            step = Step.text(sequence, 0, len(window))[:-1]
            return float(chain.log_probabilities(window[:-1], step, window[1:]).double().sum())
        except StateLostError:
            continue
        finally:
            chain.free(sequence)
