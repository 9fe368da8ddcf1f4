"""The scores whose argmax is a sample, for many rows of logits with different settings. Nothing here waits."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda import pcg64
from potluck.backends.cuda import sampling_kernels as kernels
from potluck.options import Sampling

_BLOCK = 512
_MOST_SORTED = 1 << 21  # scores at once, as sorting takes about 50 bytes for each


class SamplingKernels:
    def __init__(self, card: Accelerator) -> None:
        self._card = card
        self._jumps = torch.empty(0, 2)

    def noisy_scores(
        self,
        logits: torch.Tensor,
        samplings: Sequence[Sampling],
        generators: Sequence[np.random.Generator],
        seen: np.ndarray | None,
    ) -> torch.Tensor:
        """`generators` has each row's noise, unless all are greedy. `seen` is the tokens to penalise, row by row."""
        if seen is None and not generators:
            return logits
        card, (rows, vocabulary) = self._card, logits.shape
        table = [_settings(sampling, vocabulary) for sampling in samplings]
        settings = card.upload(torch.tensor(table, dtype=torch.float64))
        noisy = logits.new_empty(logits.shape, dtype=torch.float64)
        scores = logits if seen is None else self._penalise(logits, noisy, settings, seen)
        if not generators:
            return scores
        width = max(1, *(_ranked(sampling, vocabulary) for sampling in samplings))
        limits = self._limits(scores, settings, width)
        if len(self._jumps) < vocabulary:
            self._jumps = card.upload(pcg64.jumps(vocabulary))
        streams = card.upload(pcg64.streams(generators))
        arguments = scores, noisy, settings, limits, streams, self._jumps, scores.stride(0), vocabulary
        card.launch(kernels.add_noise, (rows, triton.cdiv(vocabulary, _BLOCK)), *arguments, BLOCK=_BLOCK)
        return noisy

    def _penalise(
        self, logits: torch.Tensor, scores: torch.Tensor, settings: torch.Tensor, seen: np.ndarray
    ) -> torch.Tensor:
        rows, count = seen.shape
        tokens = self._card.upload(torch.from_numpy(seen))
        arguments = logits, scores.copy_(logits), tokens, settings, logits.stride(0), logits.shape[1], count
        self._card.launch(kernels.penalise, (rows, triton.cdiv(count, _BLOCK)), *arguments, BLOCK=_BLOCK)
        return scores

    def _limits(self, scores: torch.Tensor, settings: torch.Tensor, width: int) -> torch.Tensor:
        """(rows, 2): each row's best score and its cutoff, which lies among its best `width`."""
        limits = settings.new_empty(len(scores), 2)
        blocks = triton.cdiv(width, _BLOCK)
        sizes = {"BLOCK": _BLOCK, "MOST_BLOCKS": triton.next_power_of_2(triton.cdiv(scores.shape[1], _BLOCK))}
        rows = max(1, _MOST_SORTED // width)
        for part, own, found in zip(scores.split(rows), settings.split(rows), limits.split(rows), strict=True):
            ranked = part.topk(width).values
            masses = settings.new_empty(len(part), blocks)
            self._card.launch(kernels.sum_masses, masses.shape, ranked, own, masses, width, BLOCK=_BLOCK)
            self._card.launch(kernels.find_cutoffs, (len(part),), ranked, own, masses, found, width, **sizes)
        return limits


def _settings(sampling: Sampling, vocabulary: int) -> list[float]:
    """A row of the kernels' settings. It is padded to 48 bytes, as Triton compiles again for a pointer's alignment."""
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    ranked = _ranked(sampling, vocabulary)
    return [sampling.temperature, ranked, sampling.top_p, log_min_p, sampling.repetition_penalty, 0]


def _ranked(sampling: Sampling, vocabulary: int) -> int:
    """How many of a row's best scores its filters need in order."""
    if sampling.temperature == 0:
        return 0
    if 0 < sampling.top_k < vocabulary:
        return sampling.top_k
    return vocabulary if sampling.top_p < 1 else 0
