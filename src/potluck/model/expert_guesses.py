"""Predicting a layer's experts, by running its router on the previous layer's input, which is close to its own."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn

from potluck.backends.limits import FEW_TOKENS

_RANKS = 8
_MIN_ACCURACY = 0.6  # the share of a rank's guesses that must be right for prefetching to pay
_DECAY = 0.95  # of an accuracy's moving average


class Guesser:
    """One layer's guesses. The accuracy of each rank is measured, as routers and models differ in it."""

    def __init__(self, router: Any) -> None:
        self._router = router
        self._accuracies = [_MIN_ACCURACY] * _RANKS
        self._ranking: Sequence[int] = ()

    def guess(self, earlier: torch.Tensor) -> list[int]:
        """The experts worth prefetching, likeliest first."""
        weight = self._router.weight
        if earlier.shape[1] != weight.shape[1]:  # latent experts have a narrower input than their router
            return []
        logits = nn.functional.linear(earlier[-FEW_TOKENS:].to(weight), weight, getattr(self._router, "bias", None))
        self._ranking = logits.amax(0).topk(min(_RANKS, len(weight))).indices.tolist()
        pairs = zip(self._ranking, self._accuracies, strict=False)
        return [expert for expert, accuracy in pairs if accuracy >= _MIN_ACCURACY]

    def check(self, chosen: Container[int]) -> None:
        """Compare the last guess with what the router chose."""
        for rank, expert in enumerate(self._ranking):
            outcome = 1.0 if expert in chosen else 0.0
            self._accuracies[rank] += (1 - _DECAY) * (outcome - self._accuracies[rank])
        self._ranking = ()
