"""The decoding loop, and the reuse of a prefix that the chain already holds."""

from collections.abc import Iterator, Sequence

import torch

from potluck.errors import StateLostError
from potluck.generation.sampling import Sampling, sample
from potluck.model.chain import Chain
from potluck.model.step import Step
from potluck.progress import Progress, silent


class Context:
    """One sequence in a chain, and the tokens that it holds."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._sequence = chain.new_sequence()
        self._held: list[int] = []

    def next_logits(self, tokens: Sequence[int], progress: Progress = silent) -> torch.Tensor:
        """The logits after `tokens`, feeding only those that are not held yet."""
        while True:
            start, held, self._held = self._reusable(tokens), self._held, []
            try:
                if start < len(held) or not start:
                    start = self._chain.keep(self._sequence, range(start))
                step = Step.text(self._sequence, start, len(tokens) - start)
                logits = self._chain.forward(tokens[start:], step, [len(step) - 1], progress)
            except StateLostError:
                continue
            self._held = list(tokens)
            return logits[0]

    def free(self) -> None:
        self._held = []
        self._chain.free(self._sequence)

    def _reusable(self, tokens: Sequence[int]) -> int:
        held, switch = self._held, self._chain.rope_switch
        if switch and (len(held) > switch) != (len(tokens) > switch):
            return 0  # every position's frequencies change
        limit = min(len(held), len(tokens) - 1)
        if held[:limit] == tokens[:limit]:
            return limit
        return next(index for index in range(limit) if held[index] != tokens[index])


def decode(context: Context, prompt: Sequence[int], sampling: Sampling, progress: Progress = silent) -> Iterator[int]:
    """The tokens that follow a prompt, for as long as the caller asks."""
    tokens = list(prompt)
    while True:
        tokens.append(sample(context.next_logits(tokens, progress), sampling, tokens))
        progress = silent
        yield tokens[-1]
