"""A chain: the embedding, stages that together hold every layer, and the head."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from potluck.errors import PotluckError, UsageError
from potluck.memory.disk import Reader
from potluck.memory.process import trim_heap
from potluck.memory.tier import Tier
from potluck.model.gates import Gates
from potluck.model.skeleton import Skeleton
from potluck.model.stage import Stage
from potluck.model.step import Step
from potluck.planner import budget
from potluck.planner.shape import ModelShape
from potluck.planner.threads import ThreadChooser
from potluck.progress import Progress, silent


class Chain:
    """Any method may raise StateLostError, after which every sequence is empty and the chain works again."""

    def __init__(
        self, skeleton: Skeleton, gates: Gates, shape: ModelShape, stages: Sequence[Stage], ram: Tier, reader: Reader
    ) -> None:
        self.stages, self.gates = stages, gates
        self.context, self.rope_switch = skeleton.context, skeleton.rope_switch
        self.passes = 0
        self._width: int = skeleton.config.hidden_size
        self._shape, self._ram, self._reader = shape, ram, reader
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._threads = ThreadChooser(torch.get_num_threads())
        self._closed = False
        self._last_tokens = 0

    @property
    def bytes_read(self) -> int:
        """Of weights, from the disk."""
        return self._reader.bytes_read

    def new_sequence(self) -> int:
        return next(self._numbers)

    def forward(
        self, tokens: Sequence[int], step: Step, wanted: Sequence[int], progress: Progress = silent
    ) -> torch.Tensor:
        """Feed a step, in as few passes as the budget allows. Return logits for the ascending indices `wanted`."""
        logits = [torch.empty(0, self._shape.vocabulary)]
        with self._guarded():
            passes = -(-len(step) // min(stage.pass_tokens() for stage in self.stages))
            size = -(-len(step) // passes)
            for start in range(0, len(step), size):
                progress("Reading the prompt", start, len(step))
                span = slice(start, start + size)
                rows = [index - start for index in wanted if start <= index < start + size]
                self._prepare(len(step[span]), len(wanted))
                with self._best_threads(len(step)):
                    hidden = self.gates.embed(tokens[span], step[span])
                    for stage in self.stages:
                        hidden = stage.forward(hidden, step[span])
                    if rows:
                        logits.append(self.gates.head(hidden[rows].to("cpu", torch.float32)))
                self.passes += 1
            progress("Reading the prompt", len(step), len(step))
        return logits[-1] if len(logits) <= 2 else torch.cat(logits[1:])

    def keep(self, sequence: int, slots: Sequence[int]) -> int:
        """Keep one path of a sequence, and return how many of its tokens are now held.

        That is none if a recurrent layer would have to go back past its snapshot.
        """
        with self._guarded():
            if not slots or not all(stage.can_keep(sequence, len(slots)) for stage in self.stages):
                self.free(sequence)
                return 0
            for stage in self.stages:
                stage.keep(sequence, slots)
        return len(slots)

    def fork(self, source: int) -> int:
        """A new sequence that starts as a copy of `source`."""
        target = self.new_sequence()
        with self._guarded():
            for stage in self.stages:
                stage.fork(source, target)
        return target

    def free(self, sequence: int) -> None:
        with self._lock:
            for stage in self.stages:
                stage.free(sequence)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for stage in self.stages:
                stage.close()
            self._reader.close()

    def _prepare(self, tokens: int, logit_rows: int) -> None:
        if self._last_tokens > budget.LEAST_PASS_TOKENS:
            trim_heap()
        self._last_tokens = tokens
        self._ram.observe()
        # The embedding and the rotary tables are made here, whichever device the layers are on.
        self._ram.reserve(self, 4 * tokens * self._width * 4 + budget.logits_bytes(self._shape, logit_rows))

    @contextmanager
    def _best_threads(self, tokens: int) -> Iterator[None]:
        """A pass of one token over weights that stream may be faster on fewer threads."""
        if tokens > 1 or self._ram.idle_bytes >= 0:
            yield
            return
        usual, chosen, start = torch.get_num_threads(), self._threads.choose(), time.perf_counter()
        torch.set_num_threads(chosen)
        try:
            yield
        finally:
            torch.set_num_threads(usual)
        self._threads.record(chosen, time.perf_counter() - start)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A pass that stops halfway, for Ctrl-C or any other reason, leaves layers that disagree. Start afresh."""
        with self._lock, torch.inference_mode():
            if self._closed:
                raise UsageError("this model has been closed. Load it again.")
            try:
                yield
            except BaseException as error:
                verdict: BaseException | None = None
                for stage in self.stages:
                    try:
                        stage.reset(error)
                    except PotluckError as explained:
                        verdict = explained
                if verdict:
                    raise verdict from error
                raise
