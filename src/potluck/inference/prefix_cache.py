"""The prefix cache: sequences stay in the KV cache, so that a prompt which starts the same way reuses them."""

import contextlib
import threading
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
        self._held: list[int] = []
        self._epoch, self.prompt_tokens = pipeline.epoch, 0

    def copy(self) -> "CachedSequence":
        other = CachedSequence(self.pipeline)
        with contextlib.suppress(StateLostError):
            other.sequence = self.pipeline.fork(self.sequence)
            other.holds(self._held)
        return other

    def __len__(self) -> int:
        return len(self._held)

    def catch_up(self, tokens: Sequence[int]) -> tuple[list[int], ForwardBatch]:
        """The uncached end of `tokens`, and its batch. Nothing counts as cached again until `holds` is called."""
        start = self.reusable(tokens)
        held, self._held = self._held, []
        if start < len(held) or not start:
            start = self.pipeline.keep(self.sequence, range(start))
        return list(tokens[start:]), ForwardBatch.text(self.sequence, start, len(tokens) - start)

    def holds(self, tokens: Sequence[int]) -> None:
        self._held, self._epoch = list(tokens), self.pipeline.epoch

    def free(self) -> None:
        self._held = []
        self.pipeline.free(self.sequence)

    def reusable(self, tokens: Sequence[int]) -> int:
        held, switch = self._held, self.pipeline.rope_switch
        if self._epoch != self.pipeline.epoch:
            return 0
        if switch and (len(held) > switch) != (len(tokens) > switch):
            return 0  # every position's frequencies change
        limit = min(len(held), len(tokens) - 1)
        if held[:limit] == tokens[:limit]:
            return limit
        return next(index for index in range(limit) if held[index] != tokens[index])


class PrefixCache:
    """The sequences of the last `kept` answers, the oldest first."""

    def __init__(self, pipeline: Pipeline, kept: int) -> None:
        self._pipeline = pipeline
        self._idle: list[CachedSequence] = []
        self._lock = threading.RLock()
        # Recurrent state cannot spill to disk, so fewer such sequences are kept.
        self._kept = kept if pipeline.takes_trees else max(1, min(kept, pipeline.most_rows() // 4))

    def take(self, tokens: Sequence[int]) -> CachedSequence:
        """A sequence for a prompt: its conversation's own, or a fork of one with a long common prefix, or a new one."""
        with self._lock:
            shared = {cached: cached.reusable(tokens) for cached in self._idle}
            own = [one for one, count in shared.items() if count >= max(1, one.prompt_tokens - _SUFFIX_TOKENS)]
            taken = max(own or shared, key=shared.__getitem__, default=None)
            if taken is not None and (own or self._kept == 1):
                self._idle.remove(taken)
            elif taken and shared[taken] >= _MIN_COPIED_TOKENS:
                taken = taken.copy()
            else:
                taken = CachedSequence(self._pipeline)
        taken.prompt_tokens = len(tokens)
        return taken

    def put(self, cached: CachedSequence) -> None:
        with self._lock:
            idle, most_tokens = self._idle, self._pipeline.most_held_tokens() // 4
            if len(cached):
                idle.append(cached)
            else:
                cached.free()
            while len(idle) > self._kept or (len(idle) > 1 and sum(map(len, idle)) > most_tokens):
                idle.pop(0).free()
