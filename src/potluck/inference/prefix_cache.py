"""The prefix cache: a prompt reuses what another text with the same start has computed, from memory or the disk."""

import time
from collections.abc import Sequence

from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.prefix_disk.disk import MIN_TOKENS, PrefixDisk
from potluck.model.pipeline import Pipeline

_SUFFIX_TOKENS = 8  # the end of a prompt, which a chat template may render differently in the next turn
_MIN_COPIED_TOKENS = 64
_TAIL_TOKENS = 64  # the end of a prompt that the next one is likely to change: its question, and the template's suffix
_SNAPSHOT_EVERY = 1024


class PrefixCache:
    """The sequences of running requests and of the last `kept` answers, and below them the `disk`."""

    def __init__(self, pipeline: Pipeline, kept: int, disk: PrefixDisk | None = None) -> None:
        self._pipeline, self._disk = pipeline, disk
        self._idle: list[CachedSequence] = []  # the oldest first
        self._running: dict[CachedSequence, None] = {}
        self._lock = pipeline.ram.lock
        # Recurrent state cannot spill to disk, so fewer such sequences are kept.
        self._kept = max(1, min(kept, pipeline.most_rows() // 4)) if pipeline.is_recurrent else kept

    def take(self, tokens: Sequence[int]) -> CachedSequence:
        """A sequence for a prompt, which holds as much of it as could be found."""
        started = time.perf_counter()
        with self._lock:
            held = [*self._idle, *self._running, *(self._disk.writer.forks if self._disk else ())]
            known = max((cached.shared(tokens) for cached in held), default=0)
            taken = self._take_held(held, tokens)
            if self._disk:
                known = max(known, self._disk.restore(taken, tokens))
            taken.prompt_tokens, taken.cached_tokens = len(tokens), taken.reusable(tokens)
            taken.marks = self._marks(taken.cached_tokens, known, len(tokens))
        taken.finding_s = time.perf_counter() - started
        return taken

    def share(self, cached: CachedSequence) -> None:
        """Offer other requests what a running one holds. Call it after each chunk of its prompt."""
        with self._lock:
            self._running[cached] = None
            is_at_mark = len(cached) in cached.marks
            if self._disk and (is_at_mark or not self._pipeline.is_recurrent):
                self._disk.save(cached)
            elif is_at_mark:
                snapshot = cached.copy()
                snapshot.prompt_tokens = cached.prompt_tokens  # so that no request takes it for its own
                self._keep(snapshot)

    def put(self, cached: CachedSequence) -> None:
        """Take back the sequence of a request that has ended."""
        with self._lock:
            self._running.pop(cached, None)
            if self._disk:
                self._disk.save(cached)
            self._keep(cached)

    def _keep(self, cached: CachedSequence) -> None:
        idle, most_tokens = self._idle, self._pipeline.most_held_tokens() // 4
        if len(cached):
            idle.append(cached)
        else:
            cached.free()
        while len(idle) > self._kept or (len(idle) > 1 and sum(map(len, idle)) > most_tokens):
            idle.pop(0).free()

    def _take_held(self, held: Sequence[CachedSequence], tokens: Sequence[int]) -> CachedSequence:
        """Its conversation's own sequence, or a fork of one with a long common prefix, or a new one."""
        counts = {cached: cached.reusable(tokens) for cached in held}
        most = max(counts.values(), default=0)
        own = [one for one in self._idle if counts[one] >= max(1, one.prompt_tokens - _SUFFIX_TOKENS)]
        taken = max(self._idle if self._kept == 1 else own, key=counts.__getitem__, default=None)
        if taken is not None and most - counts[taken] < _MIN_COPIED_TOKENS:
            self._idle.remove(taken)
            return taken
        if most >= _MIN_COPIED_TOKENS:
            return max(counts, key=counts.__getitem__).copy()
        return CachedSequence(self._pipeline)

    def _marks(self, start: int, known: int, length: int) -> list[int]:
        """Where later prompts may part from this one: where it left the `known` texts, and near its end."""
        if not self._pipeline.is_recurrent or not (self._disk or self._kept > 1):
            return []
        regular = range(0, length - _TAIL_TOKENS, _SNAPSHOT_EVERY) if self._disk else ()
        marks = [start]
        for mark in sorted({known, length - _TAIL_TOKENS, *regular}):
            if mark - marks[-1] >= MIN_TOKENS:  # each costs a pass
                marks.append(mark)
        return marks[1:]
