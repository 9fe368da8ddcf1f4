"""Logits processors: the steps from a row of logits to scores whose argmax is the next token.

Each is a pure function of the tokens so far, so it gives the same scores in a batch, on a draft's node and alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from potluck.options import Sampling

LogitsProcessor = Callable[[Sequence[int], np.ndarray], np.ndarray]  # the tokens so far and float64 scores, to scores


class Constraint(Protocol):
    """A grammar, as functions of the answer's tokens so far."""

    def mask(self, answer: Sequence[int]) -> np.ndarray:
        """Whether each token may come next."""

    def forced(self, answer: Sequence[int]) -> list[int]:
        """The next tokens, for as long as the mask leaves only one."""

    def allowed(self, answer: Sequence[int], guesses: Sequence[int]) -> int:
        """How many of `guesses` may come next, one after another."""


def processors(sampling: Sampling, prompt_length: int, constraint: Constraint | None) -> list[LogitsProcessor]:
    """The steps that these settings ask for, in transformers' order. Greedy decoding has none."""
    steps: list[LogitsProcessor] = []
    if sampling.logit_bias:
        steps.append(partial(_bias, sampling.logit_bias))
    if sampling.repetition_penalty != 1:
        steps.append(partial(_penalise_repetition, sampling))
    if sampling.frequency_penalty or sampling.presence_penalty:
        steps.append(partial(_penalise_counts, sampling, prompt_length))
    if constraint:
        steps.append(partial(_constrain, constraint, prompt_length))
    if sampling.temperature:
        steps += [partial(_scale, sampling.temperature), partial(_truncate, sampling), partial(_add_noise, sampling)]
    return steps


def noise_source(sampling: Sampling, position: int) -> np.random.Generator:
    return np.random.default_rng([sampling.seed, position])


def _bias(biases: Sequence[tuple[int, float]], history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    scores = scores.copy()
    for token, bias in biases:
        if token < len(scores):  # a draft model may have fewer
            scores[token] += bias
    return scores


def _in_window(sampling: Sampling, history: Sequence[int], start: int = 0) -> np.ndarray:
    """The tokens from `start` on that a penalty sees."""
    if sampling.penalty_window is not None:
        start = max(start, len(history) - sampling.penalty_window)
    return np.array(history[start:], dtype=np.int64)


def _penalise_repetition(sampling: Sampling, history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """transformers' penalty, on the prompt's tokens too."""
    penalty = sampling.repetition_penalty
    seen, scores = np.unique(_in_window(sampling, history)), scores.copy()
    scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    return scores


def _penalise_counts(sampling: Sampling, prompt_length: int, history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """OpenAI's two penalties, on the answer's tokens alone."""
    seen, counts = np.unique(_in_window(sampling, history, prompt_length), return_counts=True)
    scores = scores.copy()
    scores[seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    return scores


def _constrain(constraint: Constraint, prompt_length: int, history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    mask = constraint.mask(history[prompt_length:])[: len(scores)]
    return np.where(mask, scores, -np.inf)


def _scale(temperature: float, history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = scores - scores.max()
        scaled /= temperature  # in place, as page faults on a new row take longer than the arithmetic
    return scaled


def _truncate(sampling: Sampling, history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """Top-k, top-p and min-p, on scores whose largest is 0. They are one step, as top-p counts exactly k tokens."""
    if not sampling.min_p and not sampling.top_k and sampling.top_p >= 1:
        return scores
    floor = math.log(sampling.min_p) if sampling.min_p else -math.inf
    kept = np.partition(scores, -sampling.top_k)[-sampling.top_k :] if 0 < sampling.top_k < len(scores) else scores
    if sampling.top_p < 1:
        kept = np.sort(kept)[::-1]
        mass = np.exp(kept).cumsum()
        kept = kept[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]
    return np.where(scores >= max(floor, kept.min()), scores, -np.inf)


def _add_noise(sampling: Sampling, history: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """The largest of score plus Gumbel noise is a sample of the softmax. Each token's noise is fixed by its id."""
    is_candidate = scores > -np.inf
    candidates = slice(None) if is_candidate.all() else np.flatnonzero(is_candidate)
    noise = noise_source(sampling, len(history)).random(len(scores))[candidates]
    with np.errstate(divide="ignore"):
        for step in np.log, np.negative, np.log:
            step(noise, out=noise)
    if len(noise) == len(scores):
        return np.subtract(scores, noise, out=noise)
    noisy = scores.copy()
    noisy[candidates] -= noise
    return noisy
