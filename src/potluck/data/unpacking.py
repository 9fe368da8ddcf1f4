"""The bytes of a user's file or pipe, a chunk at a time, with gzip undone."""

import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from potluck.errors import UsageError, first_line

CHUNK_BYTES = 1 << 16
GZIP = b"\x1f\x8b"
_START_BYTES = 4  # tell a format or an encoding, and are no more than two lines hold


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error


def chunks_of(file: io.BufferedIOBase, source: str, waits: bool = True) -> Iterator[bytes]:
    """Unless it `waits` for whole chunks, it passes on whatever a pipe holds."""
    try:
        while chunk := file.read(CHUNK_BYTES) if waits else file.read1(CHUNK_BYTES):
            yield chunk
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}.") from error


def gunzipped(chunks: Iterator[bytes], source: str) -> Iterator[bytes]:
    """The gzip module would wait for a pipe to fill its buffer."""
    member = None  # files that were joined have several
    try:
        for chunk in chunks:
            while chunk := chunk if member else chunk.lstrip(b"\0"):
                member = member or zlib.decompressobj(16 + zlib.MAX_WBITS)
                while unpacked := member.decompress(chunk, CHUNK_BYTES):
                    yield unpacked
                    if member.eof:
                        break
                    chunk = member.unconsumed_tail
                chunk, member = member.unused_data, None if member.eof else member
    except zlib.error as error:
        raise UsageError(f"{source} is a damaged gzip file ({first_line(error)}). Copy it again.") from error
    if member:
        raise UsageError(f"{source} is a gzip file that is cut short. Copy it again.")


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The start, and all of the chunks again."""
    start = b""
    while len(start) < _START_BYTES and (chunk := next(chunks, b"")):
        start += chunk
    return start, itertools.chain([start] if start else [], chunks)


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


class ChunkFile(io.RawIOBase):
    """Chunks as a file, for the libraries that want one."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._left = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(left))
        buffer[:count], self._left = left[:count], left[count:]
        return count
