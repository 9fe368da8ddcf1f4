"""Choosing a token from logits. The noise depends on the seed and the position alone, so a seed gives one text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from potluck.errors import PotluckError
from potluck.options import Sampling

LEAST_LOGPROB = -9999  # JSON has no infinity


@dataclass(frozen=True)
class Score:
    """The model's own log-probabilities, before any sampling setting is applied."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def score(logits: torch.Tensor, token: int, count: int) -> Score:
    values = logits.log_softmax(0).clamp_(min=LEAST_LOGPROB)
    top = values.topk(min(count, len(values)))
    return Score(token, float(values[token]), list(zip(top.indices.tolist(), top.values.tolist(), strict=True)))


def sample(logits: torch.Tensor, sampling: Sampling, history: Sequence[int]) -> int:
    """The token that follows `history`."""
    if sampling.temperature == 0 and sampling.repetition_penalty == 1:
        values = logits.numpy()
        token = int(values.argmax())  # which finds a NaN too
        check_peak(values[token])
        return token
    return int(noisy_scores(logits, sampling, history).argmax())


def noisy_scores(logits: torch.Tensor, sampling: Sampling, history: Sequence[int]) -> np.ndarray:
    """Scores whose argmax is the sample, by the Gumbel-max trick. The filters apply in transformers' order."""
    scores = logits.numpy().astype(np.float64)
    check_peak(scores.max())
    if sampling.repetition_penalty != 1:
        seen = np.unique(history)
        penalty = np.where(scores[seen] < 0, sampling.repetition_penalty, 1 / sampling.repetition_penalty)
        scores[seen] *= penalty
    if sampling.temperature == 0:
        return scores

    with np.errstate(over="ignore"):
        scores = (scores - scores.max()) / sampling.temperature
    floor = math.log(sampling.min_p) if sampling.min_p else -math.inf
    kept = np.partition(scores, -sampling.top_k)[-sampling.top_k :] if 0 < sampling.top_k < len(scores) else scores
    if sampling.top_p < 1:
        kept = np.sort(kept)[::-1]
        mass = np.exp(kept).cumsum()
        kept = kept[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]
    candidates = np.flatnonzero(scores >= max(floor, kept.min()))
    # The largest of score plus Gumbel noise is a sample of the softmax. Each token's noise is fixed by its id.
    uniform = noise_source(sampling, len(history)).random(len(scores))[candidates]
    noisy = np.full_like(scores, -np.inf)
    with np.errstate(divide="ignore"):
        noisy[candidates] = scores[candidates] - np.log(-np.log(uniform))
    return noisy


def noise_source(sampling: Sampling, position: int) -> np.random.Generator:
    return np.random.default_rng([sampling.seed, position])


def check_peak(largest_logit: float) -> None:
    if not math.isfinite(largest_logit):
        raise PotluckError(
            "the model's output is not a number. Its weights may be damaged; on a GPU, try --device cpu."
        )
