"""Predicting a layer's experts, by running its router on the previous layer's input, which is close to its own."""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

import numpy as np

_TOKENS = 4  # the last ones of a pass, for which it guesses
_RANKS = 8
_MIN_ACCURACY = 0.6  # the share of a rank's guesses that must be right for prefetching to pay
_DECAY = 0.95  # of an accuracy's moving average


class Guesser:
    """One layer's guesses. The accuracy of each rank is measured, as routers and models differ in it."""

    def __init__(self, router: Any) -> None:
        self._router = router
        self._accuracies = [_MIN_ACCURACY] * _RANKS
        self._ranking: Sequence[int] = ()

    def guess(self, earlier: np.ndarray) -> list[int]:
        """The experts worth prefetching, likeliest first."""
        weight, bias = self._parameters
        if earlier.shape[1] != weight.shape[1]:  # latent experts have a narrower input than their router
            return []
        # torch's calls take several times as long with cold caches, and numpy's matmul would wake its own threads.
        logits = np.einsum("tc,ec->te", earlier[-_TOKENS:], weight)
        best = logits[0] if len(logits) == 1 else logits.max(0)
        self._ranking = (best if bias is None else best + bias).argsort()[: -_RANKS - 1 : -1].tolist()
        pairs = zip(self._ranking, self._accuracies, strict=False)
        return [expert for expert, accuracy in pairs if accuracy >= _MIN_ACCURACY]

    def check(self, chosen: Container[int]) -> None:
        """Compare the last guess with what the router chose."""
        for rank, expert in enumerate(self._ranking):
            outcome = 1.0 if expert in chosen else 0.0
            self._accuracies[rank] += (1 - _DECAY) * (outcome - self._accuracies[rank])
        self._ranking = ()

    @cached_property
    def _parameters(self) -> tuple[np.ndarray, np.ndarray | None]:
        weight, bias = self._router.weight, getattr(self._router, "bias", None)
        return weight.detach().float().numpy(), None if bias is None else bias.detach().float().numpy()
