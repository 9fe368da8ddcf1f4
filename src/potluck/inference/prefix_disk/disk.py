"""The prefix cache's tier on disk, as the tier in memory sees it."""

from collections.abc import Callable, Sequence

from potluck.errors import PotluckError, StateLostError
from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.prefix_disk.folder import Folder, Found
from potluck.inference.prefix_disk.key import pipeline_key, with_rope
from potluck.inference.prefix_disk.reader import PrefixReader
from potluck.inference.prefix_disk.writer import PrefixWriter
from potluck.memory.process import allow_many_files
from potluck.model.pipeline import Pipeline
from potluck.model.stage import LocalStage

MIN_TOKENS = 32  # fewer are computed in about the time of one


class PrefixDisk:
    """For a pipeline whose `stages` are all on this machine. `weights` is their key."""

    def __init__(
        self,
        pipeline: Pipeline,
        stages: Sequence[LocalStage],
        weights: str,
        most_bytes: int,
        warn: Callable[[str], None],
    ) -> None:
        self._pipeline, self._stages, self._key = pipeline, stages, pipeline_key(weights, stages)
        self._folder = Folder(most_bytes)
        self._reader = PrefixReader(stages)
        self.writer = PrefixWriter(pipeline, stages, self._folder, warn)
        allow_many_files()

    def save(self, cached: CachedSequence) -> None:
        if len(cached) >= MIN_TOKENS and cached.is_current:
            self.writer.save(cached, with_rope(self._key, self._pipeline.rope_switch, cached.text_length))

    def restore(self, cached: CachedSequence, tokens: Sequence[int]) -> int:
        """Give a sequence more of a prompt, if the disk has enough more. Return how many of its tokens it knows."""
        key = with_rope(self._key, self._pipeline.rope_switch, len(tokens))
        while len(tokens) - cached.reusable(tokens) > MIN_TOKENS:
            found = self._folder.find(key, tokens[:-1])
            if self._try(cached, tokens, found):
                return found.length
        return 0

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self._reader.close()

    def _try(self, cached: CachedSequence, tokens: Sequence[int], found: Found) -> bool:
        """False if a file was damaged. It has then been dropped, and the next search stops before it."""
        length, state = found.length, None
        if self._pipeline.is_recurrent:
            lengths = sorted((count for count in found.states if count <= found.length), reverse=True)
            states = ((count, file) for count in lengths if (file := self._folder.open(found.states[count])))
            length, state = next(states, (0, None))
        if length - cached.reusable(tokens) < MIN_TOKENS:
            return True
        pieces = [piece for piece in found.pieces if piece.start < length]
        self._folder.touch([piece.file.path for piece in pieces] + ([state.path] if state else []))
        with self._pipeline.guarded():
            cached.warn_reader()  # its last blocks are replaced, and that may fail halfway
            cached.cut(cached.reusable(tokens))
            self._pipeline.ram.observe()
            try:
                if state:  # first, as it cannot spill
                    self._reader.restore_state(cached.sequence, state, length)
                self._reader.restore_rows(cached.sequence, pieces, length, len(tokens))
            except (PotluckError, RuntimeError) as error:
                cards = [stage.accelerator for stage in self._stages if stage.accelerator]
                if not isinstance(error, PotluckError) and not any(card.is_full(error) for card in cards):
                    raise
                cached.free()  # and compute it instead, which costs the other sequences nothing
                return not isinstance(error, StateLostError)
        cached.holds(tokens[:length], len(tokens))
        return True
