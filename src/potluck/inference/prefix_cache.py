"""The prefix cache: sequences stay in the KV cache, so that a prompt which starts the same way reuses them."""

import contextlib
import sys
from collections.abc import Sequence

from potluck.errors import StateLostError
from potluck.model.forward_batch import ForwardBatch
from potluck.model.pipeline import Pipeline

_SUFFIX_TOKENS = 8  # the end of a prompt, which a chat template may render differently in the next turn
_MIN_COPIED_TOKENS = 64


class CachedSequence:
    """A sequence in a pipeline's KV cache, and the tokens that it holds."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.sequence = pipeline.new_sequence()
        self.prompt_tokens = 0
        self.cached_tokens = 0  # of its prompt, those that were not computed for it
        self.marks: Sequence[int] = ()  # the lengths at which its recurrent state is worth a snapshot, ascending
        self._held: list[int] = []
        self._text_length = 0  # of the text that the held tokens were computed as a part of
        self._epoch = pipeline.epoch

    def copy(self) -> "CachedSequence":
        other = CachedSequence(self.pipeline)
        with contextlib.suppress(StateLostError):
            other.sequence = self.pipeline.fork(self.sequence)
            other.holds(self._held, self._text_length)
        return other

    def __len__(self) -> int:
        return len(self._held)

    def catch_up(self, tokens: Sequence[int]) -> tuple[list[int], ForwardBatch]:
        """The uncached end of `tokens`, and its batch. Nothing counts as cached again until `holds` is called."""
        start = self.reusable(tokens)
        held, self._held = self._held, []
        if start < len(held) or not start:
            start = self.pipeline.keep(self.sequence, range(start))
        self.cached_tokens = min(self.cached_tokens, start)
        return list(tokens[start:]), ForwardBatch.text(self.sequence, start, len(tokens) - start)

    def chunk_limit(self, start: int) -> int:
        """The most tokens for a chunk of the prompt that follows `start` others. It must not pass a mark."""
        return next((mark - start for mark in self.marks if mark > start), sys.maxsize)

    def holds(self, tokens: Sequence[int], length: int = 0) -> None:
        """`length` is that of the whole text, if `tokens` are only its start."""
        self._held, self._epoch = list(tokens), self.pipeline.epoch
        self._text_length = max(length, len(tokens))

    def free(self) -> None:
        self._held = []
        self.pipeline.free(self.sequence)

    def reusable(self, tokens: Sequence[int]) -> int:
        """How many of these tokens it holds and can go on from. The last is left out, as its logits are needed."""
        held, switch = self._held, self.pipeline.rope_switch
        if self._epoch != self.pipeline.epoch:
            return 0
        if switch and (self._text_length > switch) != (len(tokens) > switch):
            return 0  # every position's frequencies change
        limit = min(len(held), len(tokens) - 1)
        if held[:limit] != tokens[:limit]:
            limit = next((index for index in range(limit) if held[index] != tokens[index]), limit)
        return 0 if limit < len(held) and self.pipeline.is_recurrent else limit


class PrefixCache:
    """The sequences of running requests, and those of the last `kept` answers."""

    def __init__(self, pipeline: Pipeline, kept: int) -> None:
        self._pipeline = pipeline
        self._idle: list[CachedSequence] = []  # the oldest first
        self._running: dict[CachedSequence, None] = {}
        self._lock = pipeline.ram.lock
        # Recurrent state cannot spill to disk, so fewer such sequences are kept.
        self._kept = kept if pipeline.takes_trees else max(1, min(kept, pipeline.most_rows() // 4))

    def take(self, tokens: Sequence[int]) -> CachedSequence:
        """A sequence for a prompt: its conversation's own, or a fork of one with a long common prefix, or a new one."""
        with self._lock:
            taken = self._take_held(tokens)
            taken.prompt_tokens, taken.cached_tokens = len(tokens), taken.reusable(tokens)
        return taken

    def share(self, cached: CachedSequence) -> None:
        """Offer other requests what a running one holds. Call it after each chunk of its prompt."""
        with self._lock:
            self._running[cached] = None

    def put(self, cached: CachedSequence) -> None:
        with self._lock:
            self._running.pop(cached, None)
            idle, most_tokens = self._idle, self._pipeline.most_held_tokens() // 4
            if len(cached):
                idle.append(cached)
            else:
                cached.free()
            while len(idle) > self._kept or (len(idle) > 1 and sum(map(len, idle)) > most_tokens):
                idle.pop(0).free()

    def _take_held(self, tokens: Sequence[int]) -> CachedSequence:
        shared = {cached: cached.reusable(tokens) for cached in [*self._idle, *self._running]}
        own = [
            one for one in self._idle if self._kept == 1 or shared[one] >= max(1, one.prompt_tokens - _SUFFIX_TOKENS)
        ]
        most = max(shared.values(), default=0)
        taken = max(own, key=shared.__getitem__, default=None)
        if taken is not None and most - shared[taken] < _MIN_COPIED_TOKENS:
            self._idle.remove(taken)
            return taken
        if most >= _MIN_COPIED_TOKENS:
            return max(shared, key=shared.__getitem__).copy()
        return CachedSequence(self._pipeline)
