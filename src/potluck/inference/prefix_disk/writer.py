"""Saving sequences to the prefix cache's files, on a thread that takes turns with the passes."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch

from potluck.errors import PotluckError, StateLostError
from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.prefix_disk.file import Chunk, NewFile, Section
from potluck.inference.prefix_disk.folder import ROWS, STATE, Folder, NoRoomError, Piece, new_name
from potluck.inference.prefix_disk.turns import Turns
from potluck.model.pipeline import Pipeline
from potluck.model.snapshots import describe
from potluck.model.stage import LocalStage

FILE_TOKENS = 256
_MOST_WAITING = 64
_INFINITY_BITS: dict[torch.dtype, np.int16 | np.int32] = {
    torch.float32: np.int32(0x7F800000),
    torch.bfloat16: np.int16(0x7F80),
    torch.float16: np.int16(0x7C00),
}


@dataclass(eq=False)
class _Job:
    """It reads its request's own sequence until that is about to be cut, as a fork would cost copies of blocks."""

    cached: CachedSequence
    key: str
    tokens: list[int]
    epoch: int
    is_fork: bool = False


class PrefixWriter:
    """Its thread runs only while there is work, and Python waits for it at exit."""

    def __init__(
        self, pipeline: Pipeline, stages: Sequence[LocalStage], folder: Folder, warn: Callable[[str], None]
    ) -> None:
        self._pipeline, self._stages, self._folder, self._warn = pipeline, stages, folder, warn
        self._lock = pipeline.ram.lock
        self._turns = Turns(self._lock)
        self._jobs: list[_Job] = []  # the first is being written
        self._thread: threading.Thread | None = None
        self._is_closed = self._has_warned = False
        # Recurrent state cannot spill to disk, so fewer such sequences may wait.
        self._most_jobs = max(3, pipeline.most_rows() // 4) if pipeline.is_recurrent else _MOST_WAITING

    @property
    def forks(self) -> list[CachedSequence]:
        """The sequences that are held only until they have been written."""
        return [job.cached for job in self._jobs if job.is_fork]

    def save(self, cached: CachedSequence, key: str) -> None:
        """Write what a sequence holds now. If the disk cannot keep up, what has waited longest is left out."""
        with self._lock:
            if self._is_closed or sys.is_finalizing():  # when Python would wait for a new thread for ever
                return
            cached.before_cut = self._fork
            job = _Job(cached, key, cached.tokens, self._pipeline.epoch)
            self._jobs[1:] = [other for other in self._jobs[1:] if other.cached is not cached]
            self._jobs.append(job)
            if self._pipeline.is_recurrent:  # whose state moves on with every token
                self._fork(cached)
            if len(self._jobs) > self._most_jobs:
                self._drop(self._jobs[1])
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, name="potluck-prefix-writer", daemon=False)
                with contextlib.suppress(RuntimeError):  # there are too many threads: the next call tries again
                    self._thread.start()

    def wait(self) -> None:
        while (thread := self._thread) and thread.is_alive():
            thread.join()

    def close(self) -> None:
        """Finish what waits, unless this is interrupted."""
        try:
            self.wait()
        finally:
            self._is_closed = True

    def _fork(self, cached: CachedSequence) -> None:
        with self._lock:
            for job in self._jobs:
                if job.cached is cached:
                    job.cached, job.is_fork = cached.copy(), True

    def _drop(self, job: _Job) -> None:
        self._jobs.remove(job)
        if job.is_fork:
            job.cached.free()

    def _work(self) -> None:
        try:
            while job := self._next_job():
                self._run(job)
        except BaseException:
            self._is_closed, self._thread = True, None
            raise
        finally:
            self._turns.end()

    def _next_job(self) -> _Job | None:
        with self._turns.locked():
            if self._thread is not threading.current_thread():  # Ctrl-C came as it started, and it was replaced
                return None
            if self._jobs:
                return self._jobs[0]
            self._thread = None
            return None

    def _run(self, job: _Job) -> None:
        paths: list[Path] = []
        try:
            self._write_missing(job, paths)
        except (NoRoomError, StateLostError, FileNotFoundError):  # the last if `potluck cache clear` came between
            pass
        except (OSError, PotluckError) as error:
            if not self._has_warned:
                self._has_warned = True
                reason = error.strerror if isinstance(error, OSError) else error
                self._warn(f"prompts are not being kept in {self._folder.path} ({reason}), so they will be read again.")
        finally:
            self._folder.touch(paths)
            with self._turns.locked():
                self._drop(job)

    def _write_missing(self, job: _Job, paths: list[Path]) -> None:
        """`paths` gets all of the text's files, old and new, in order."""
        found = self._folder.find(job.key, job.tokens)
        for step in _steps(found.pieces, len(job.tokens)):
            paths.append(step.file.path if isinstance(step, Piece) else self._write_rows(job, step, paths))
        if self._pipeline.is_recurrent:
            paths.append(found.states.get(len(job.tokens)) or self._write_state(job, paths))

    def _write_rows(self, job: _Job, span: range, spared: Sequence[Path]) -> Path:
        with self._reading(job):
            shapes = [stage.store.shapes(job.cached.sequence) for stage in self._stages]
        tables = [(index, shape) for index, own in enumerate(shapes) for shape in own]

        def fill(chunk: Chunk, into: torch.Tensor) -> None:
            index, shape = tables[chunk.section]
            stage, first = self._stages[index], span.start // shape.stride + chunk.rows.start
            with self._reading(job):
                stage.store.copy_rows(job.cached.sequence, shape.key, first, into)
            if _has_nan(into, stage.weights.dtype):  # which may have come from a later token, of this text alone
                raise StateLostError("the KV cache has overflowed.")

        facts = {
            "start": span.start,
            "tokens": job.tokens[span.start : span.stop],
            "tables": [(index, astuple(shape)) for index, shape in tables],
        }
        sections = [Section(span.stop // one.stride - span.start // one.stride, one.row_bytes) for _, one in tables]
        name = new_name(job.key, job.tokens[: span.start + 1], ROWS)
        return self._write(NewFile(name, facts, sections), fill, spared)

    def _write_state(self, job: _Job, spared: Sequence[Path]) -> Path:
        tensors: list[torch.Tensor] = []
        with self._reading(job):
            caches = [stage.recurrent_state(job.cached.sequence, len(job.tokens)) for stage in self._stages]
            states = [describe(cache, tensors) for cache in caches]

        def fill(chunk: Chunk, into: torch.Tensor) -> None:
            with self._reading(job):
                into.numpy()[:] = tensors[chunk.section][chunk.rows.start : chunk.rows.stop].cpu().numpy()

        sections = [Section(len(tensor), 1) for tensor in tensors]
        return self._write(NewFile(new_name(job.key, job.tokens, STATE), {"states": states}, sections), fill, spared)

    def _write(self, new: NewFile, fill: Callable[[Chunk, torch.Tensor], None], spared: Sequence[Path]) -> Path:
        with self._folder.create(new, spared) as file:
            new.write(file, fill)
        return self._folder.path / new.name

    @contextlib.contextmanager
    def _reading(self, job: _Job) -> Iterator[None]:
        with self._turns.locked():
            if self._is_closed or job.epoch != self._pipeline.epoch:
                raise StateLostError("the sequence was dropped before it was saved.")
            yield


def _steps(pieces: Sequence[Piece], length: int) -> Iterator[Piece | range]:
    """A text from its start: the pieces that are stored, and the tokens of each file that is missing."""
    done = 0
    for piece in [*pieces, None]:
        while done < (stop := piece.start if piece else length):
            span = range(done, min(stop, done - done % FILE_TOKENS + FILE_TOKENS))
            yield span
            done = span.stop
        if piece:
            yield piece
            done = piece.stop


def _has_nan(data: torch.Tensor, dtype: torch.dtype) -> bool:
    """With numpy, as torch would start a second pool of spinning threads."""
    infinity = _INFINITY_BITS[dtype]
    bits = data.numpy().view(infinity.dtype)
    return bool((bits & np.iinfo(infinity.dtype).max).max() > infinity)
