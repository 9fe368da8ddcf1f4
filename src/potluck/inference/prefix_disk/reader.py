"""Restoring a sequence from the prefix cache's files.

Blocks that fit in memory are read at once. The others stay in their files, where each pass reads them as it would read
the spill file. So a long prefix is not copied from disk to disk.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import torch

from potluck.inference.prefix_disk.file import Chunk, StoredFile
from potluck.inference.prefix_disk.folder import Piece
from potluck.memory.buffers import ALIGNMENT, allocate_pages
from potluck.model.kv_cache import TableShape
from potluck.model.snapshots import rebuild
from potluck.model.stage import LocalStage

_THREADS = 4  # which keep the disk's queue full, and share the checksums


@dataclass(frozen=True)
class _Part:
    """Some of a chunk's bytes."""

    file: StoredFile
    chunk: Chunk
    start: int
    stop: int


class PrefixReader:
    """Its callers hold the pipeline's lock. Damage raises StateLostError, now or in the pass that comes upon it."""

    def __init__(self, stages: Sequence[LocalStage]) -> None:
        self._stages = stages
        self._threads = ThreadPoolExecutor(_THREADS, "potluck-prefix-reader")
        # The last chunk that could not be read in place. Its next part is usually wanted next.
        self._buffered: tuple[str, int] | None = None
        self._buffer = memoryview(b"")

    def restore_rows(self, sequence: int, pieces: Sequence[Piece], length: int, room: int) -> None:
        """Bring a sequence that holds a text's first tokens, or none, to `length` of them, with `room` for more."""
        tables = [(stage, TableShape.parse(shape)) for stage, shape in pieces[0].file.facts["tables"]]
        for number, stage in enumerate(self._stages):
            own = {
                shape: partial(self._read_rows, pieces, section, shape.stride)
                for section, (index, shape) in enumerate(tables)
                if index == number
            }
            stage.store.restore(sequence, length, own, room)

    def restore_state(self, sequence: int, file: StoredFile, length: int) -> None:
        for stage, record in zip(self._stages, file.facts["states"], strict=True):
            if record is not None:
                fill = partial(self._read_tensor, file)
                stage.restore_state(sequence, length, partial(rebuild, record, stage.weights.device, fill))

    def close(self) -> None:
        self._threads.shutdown()

    def _read_rows(self, pieces: Sequence[Piece], section: int, stride: int, rows: range, into: torch.Tensor) -> None:
        parts: list[_Part] = []
        for piece in pieces:
            first, stop = max(rows.start, piece.start // stride), min(rows.stop, piece.stop // stride)
            if first < stop:
                base = piece.file.facts["start"] // stride
                parts += _parts(piece.file, section, range(first - base, stop - base))
        self._read(parts, into)

    def _read_tensor(self, file: StoredFile, section: int, into: torch.Tensor) -> None:
        self._read(list(_parts(file, section, range(file.sections[section].rows))), into)

    def _read(self, parts: Sequence[_Part], into: torch.Tensor) -> None:
        """Whole chunks go straight to their places, if direct reads allow that."""
        view, offset = into.numpy().data, 0
        reads = []
        try:
            for part in parts:
                size_bytes = part.stop - part.start
                target = view[offset : offset + size_bytes]
                if size_bytes == part.chunk.padded_bytes and (into.data_ptr() + offset) % ALIGNMENT == 0:
                    reads.append(self._threads.submit(part.file.read, part.chunk, target))
                else:
                    target[:] = self._through_buffer(part.file, part.chunk)[part.start : part.stop]
                offset += size_bytes
        finally:
            wait(reads)  # no thread may write to the memory after this call
        for read in reads:
            read.result()
        assert offset == len(view)

    def _through_buffer(self, file: StoredFile, chunk: Chunk) -> memoryview:
        if self._buffered != (file.path.name, chunk.number):
            self._buffered = None
            if len(self._buffer) < chunk.padded_bytes:
                self._buffer = allocate_pages(chunk.padded_bytes)
            file.read(chunk, self._buffer)
            self._buffered = file.path.name, chunk.number
        return self._buffer


def _parts(file: StoredFile, section: int, rows: range) -> Iterator[_Part]:
    row_bytes = file.sections[section].row_bytes
    for chunk in file.chunks(section):
        first, stop = max(rows.start, chunk.rows.start), min(rows.stop, chunk.rows.stop)
        if first < stop:
            yield _Part(file, chunk, (first - chunk.rows.start) * row_bytes, (stop - chunk.rows.start) * row_bytes)
