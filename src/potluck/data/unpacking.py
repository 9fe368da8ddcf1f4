"""The bytes of a user's file or pipe, a chunk at a time, with gzip undone."""

import gzip
import io
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, AnyStr

from potluck.errors import UsageError, first_line

CHUNK_BYTES = 1 << 16
GZIP = b"\x1f\x8b"


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error


def chunks_of(file: io.BufferedIOBase, source: str) -> Iterator[bytes]:
    """Whatever the file has ready, so that a pipe is never asked to fill a chunk."""
    try:
        while chunk := file.read1(CHUNK_BYTES):
            yield chunk
    except EOFError as error:
        raise UsageError(f"{source} is a gzip file that is cut short. Copy it again.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{source} is a damaged gzip file ({first_line(error)}). Copy it again.") from error
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}.") from error


def gunzipped(chunks: Iterator[bytes], source: str) -> Iterator[bytes]:
    return chunks_of(gzip.open(ChunkFile(chunks)), source)


def peek(
    chunks: Iterator[AnyStr], start: AnyStr, is_enough: Callable[[AnyStr], Any]
) -> tuple[AnyStr, Iterator[AnyStr]]:
    """`start`, with chunks added until it is enough, and then the whole stream from `start` on."""
    while not is_enough(start) and (chunk := next(chunks, None)) is not None:
        start += chunk
    return start, itertools.chain([start], chunks)


def has_signature(start: bytes) -> bool:
    """Whether there are enough bytes to tell a format or a byte-order mark. A short line is not kept waiting."""
    return len(start) >= 4 or (start.endswith(b"\n") and b"\0" not in start)


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


class ChunkFile(io.RawIOBase):
    """Chunks as a file, for the libraries that want one."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.readinto(buffer)
