"""Flat parameter files: float32 values, one parameter after another with no header, read and written in spans."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import torch

from potluck.errors import ReadError
from potluck.memory.disk_file import DiskFile
from potluck.units import MIB

Sizes = Mapping[str, int]  # each parameter's number of values
SPAN_VALUES = 1 << 18
WORKING_BYTES = 24 * 4 * SPAN_VALUES  # the most that arithmetic on spans holds at once
_CACHED_BYTES = 16 * MIB


class Span(NamedTuple):
    """A slice of a flattened parameter."""

    name: str
    start: int
    size: int


Read = Callable[[Span], torch.Tensor]
Write = Callable[[Span, torch.Tensor], None]


def spans(sizes: Sizes) -> Iterator[Span]:
    for name, size in sizes.items():
        for start in range(0, size, SPAN_VALUES):
            yield Span(name, start, min(SPAN_VALUES, size - start))


class Pieces:
    """A file that is read and written in pieces. A large one keeps out of the page cache, and so out of the budget."""

    def __init__(self, path: Path, new_bytes: int | None = None, keep: bool = False) -> None:
        """With `new_bytes` it is written: it starts as that many zeros, or with `keep` as that many of its own bytes.

        It is on the disk at the end of a `with`.
        """
        self.path, self._writes = path, new_bytes is not None
        if self._writes:
            if not keep:
                path.unlink(missing_ok=True)  # it may be a link, or be open elsewhere
            path.touch()
            os.truncate(path, new_bytes or 0)
        raw = path.open("r+b" if self._writes else "rb", buffering=0)
        self._file = DiskFile(raw, direct=False)
        self.size_bytes = os.fstat(raw.fileno()).st_size
        self._large = keep or self.size_bytes > _CACHED_BYTES // 4
        self._cached_bytes = 0

    def read_bytes(self, offset: int, size_bytes: int) -> torch.Tensor:
        data = torch.empty(size_bytes, dtype=torch.uint8)
        if self._file.read(offset, data, size_bytes) < size_bytes:
            raise ReadError(f"{self.path} is shorter than it should be.")
        if self._large:
            self._file.forget(offset, size_bytes)
        return data

    def chunks(self, start: int, end: int, chunk_bytes: int) -> Iterator[memoryview]:
        for offset in range(start, end, chunk_bytes):
            yield self.read_bytes(offset, min(chunk_bytes, end - offset)).numpy().data

    def write_bytes(self, offset: int, data: torch.Tensor | bytes | bytearray) -> None:
        if not isinstance(data, torch.Tensor):
            data = torch.frombuffer(data if isinstance(data, bytearray) else bytearray(data), dtype=torch.uint8)
        self._file.write(offset, data.contiguous().view(-1).view(torch.uint8))
        self._cached_bytes += data.nbytes
        if self._large and self._cached_bytes >= _CACHED_BYTES:
            self._flush()

    def close(self) -> None:
        """Close without waiting for the disk."""
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        try:
            if self._writes and not error:
                self._flush()
        finally:
            self.close()

    def _flush(self) -> None:
        self._file.sync()
        self._cached_bytes = 0
        if self._large:
            self._file.forget(0, 0)


class FlatParams(Pieces):
    def __init__(self, path: Path, sizes: Sizes, new: bool = False) -> None:
        self.starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        super().__init__(path, 4 * sum(sizes.values()) if new else None)

    def read(self, span: Span) -> torch.Tensor:
        return self.read_bytes(4 * (self.starts[span.name] + span.start), 4 * span.size).view(torch.float32)

    def write(self, span: Span, values: torch.Tensor) -> None:
        self.write_bytes(4 * (self.starts[span.name] + span.start), values)
