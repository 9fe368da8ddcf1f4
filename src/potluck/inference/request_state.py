"""A running request, as the decoder and the drafters see it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.sampler import Draw, Sampler
from potluck.inference.sampling import Score


@dataclass(eq=False)
class RequestState:
    cached: CachedSequence
    tokens: list[int]  # its prompt and its answer so far
    sampler: Sampler
    limit: int  # the most tokens that it may come to
    end_tokens: frozenset[int] = frozenset()
    prompt_scores: list[Score] | None = None  # those found so far, while they are wanted
    scores: list[Score] = field(default_factory=list)  # of its newest tokens, if those are wanted
    unfed: int = 0  # the newest tokens, which no pass has seen: one that was sampled, and any that were forced
    overtaken: int = 0  # the tokens of other prompts that were read while its own waited
    error: Exception | None = None

    def draw(self, path: list[int]) -> Draw:
        """How to sample the token that follows its own and then a drafted `path`."""
        return self.sampler.draw(self.tokens, path)

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Work for this request only. An exception ends the block and the request, and leaves the batch unharmed."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error
