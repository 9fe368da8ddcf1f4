"""One file of the prefix cache: a header, and then sections of rows in chunks that each have a checksum.

A file never changes once it has its name. docs/formats.md has the layout.
"""

import itertools
import json
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from potluck.errors import StateLostError
from potluck.memory.buffers import ALIGNMENT, allocate, allocate_pages
from potluck.memory.disk_file import DiskFile
from potluck.units import KIB, MIB, round_up

VERSION = 1
CHUNK_BYTES = MIB
_MAGIC = b"potluck-prefix\0\0"
_PREAMBLE = struct.Struct("<16sIIII")  # the magic, the version, the JSON's bytes, the chunks, and the header's CRC-32
_USUAL_HEADER_BYTES, _MOST_HEADER_BYTES = 16 * KIB, 4 * MIB


@dataclass(frozen=True)
class Section:
    rows: int
    row_bytes: int


@dataclass(frozen=True)
class Chunk:
    number: int
    section: int
    rows: range  # of its section
    offset: int  # from the end of the header
    size_bytes: int

    @property
    def padded_bytes(self) -> int:
        return round_up(self.size_bytes, ALIGNMENT)


def cut_chunks(sections: Sequence[Section]) -> Iterator[Chunk]:
    numbers, offset = itertools.count(), 0
    for index, section in enumerate(sections):
        step = max(1, CHUNK_BYTES // section.row_bytes)
        for first in range(0, section.rows, step):
            rows = range(first, min(first + step, section.rows))
            chunk = Chunk(next(numbers), index, rows, offset, len(rows) * section.row_bytes)
            offset += chunk.padded_bytes
            yield chunk


class NewFile:
    """The layout of a file that is to be written. `facts` are plain data, and say what its sections are."""

    def __init__(self, name: str, facts: dict[str, Any], sections: Sequence[Section]) -> None:
        shapes = [(section.rows, section.row_bytes) for section in sections]
        self.name = name
        self._json = json.dumps({"name": name, "sections": shapes, "facts": facts}, separators=(",", ":")).encode()
        self._chunks = list(cut_chunks(sections))
        self._header_bytes = _header_bytes(len(self._json), len(self._chunks))
        self.size_bytes = self._header_bytes + sum(chunk.padded_bytes for chunk in self._chunks)

    def write(self, file: DiskFile, fill: Callable[[Chunk, torch.Tensor], None]) -> None:
        """`fill` puts a chunk's bytes into a buffer of their size."""
        buffer = allocate(max((chunk.padded_bytes for chunk in self._chunks), default=ALIGNMENT))
        checksums = []
        for chunk in self._chunks:
            fill(chunk, buffer[: chunk.size_bytes])
            checksums.append(_checksum(buffer.numpy().data[: chunk.padded_bytes]))
            _write(file, self._header_bytes + chunk.offset, buffer[: chunk.padded_bytes])
        body = self._json + struct.pack(f"<{len(checksums)}I", *checksums)
        header = _PREAMBLE.pack(_MAGIC, VERSION, len(self._json), len(checksums), zlib.crc32(body)) + body
        buffer = allocate(self._header_bytes)
        buffer.numpy().data[: len(header)] = header
        _write(file, 0, buffer)


class StoredFile:
    """An open file, which stays readable if another process removes it. It is closed with its last reference.

    Damage raises StateLostError, after `on_damage` has been told.
    """

    def __init__(self, path: Path, on_damage: Callable[[Path], None]) -> None:
        self.path, self._on_damage = path, on_damage
        self._file = DiskFile(path.open("rb", buffering=0), direct=True)
        weakref.finalize(self, self._file.close)
        self._verified: set[int] = set()
        text, self._checksums = self._read_header()
        header = json.loads(text)
        if header["name"] != path.name:
            raise self._damaged()
        self.facts: dict[str, Any] = header["facts"]
        self.sections = [Section(*shape) for shape in header["sections"]]
        self._header_bytes = _header_bytes(len(text), len(self._checksums))
        self._chunks: list[list[Chunk]] = []

    def chunks(self, section: int) -> list[Chunk]:
        if not self._chunks:
            self._chunks = [[] for _ in self.sections]
            for chunk in cut_chunks(self.sections):
                self._chunks[chunk.section].append(chunk)
        return self._chunks[section]

    def read(self, chunk: Chunk, into: memoryview) -> None:
        """`into` is aligned, and has room for the chunk's padding too."""
        self._read(self._header_bytes + chunk.offset, into[: chunk.padded_bytes], chunk.padded_bytes)
        if chunk.number not in self._verified:
            if _checksum(into[: chunk.padded_bytes]) != self._checksums[chunk.number]:
                raise self._damaged()
            self._verified.add(chunk.number)

    def _read_header(self) -> tuple[bytes, tuple[int, ...]]:
        """Its JSON, and each chunk's checksum."""
        data = allocate_pages(_USUAL_HEADER_BYTES)
        done = self._read(0, data, _PREAMBLE.size)
        magic, version, json_bytes, chunks, checksum = _PREAMBLE.unpack_from(data)
        size_bytes = _header_bytes(json_bytes, chunks)
        if magic != _MAGIC or version != VERSION or size_bytes > _MOST_HEADER_BYTES:
            raise self._damaged()
        if size_bytes > done:
            data = allocate_pages(size_bytes)
            self._read(0, data, size_bytes)
        body = data[_PREAMBLE.size :][: json_bytes + 4 * chunks]
        if zlib.crc32(body) != checksum:
            raise self._damaged()
        return bytes(body[:json_bytes]), struct.unpack_from(f"<{chunks}I", body, json_bytes)

    def _read(self, offset: int, into: memoryview, needed_bytes: int) -> int:
        try:
            done = self._file.read(offset, into, needed_bytes)
        except OSError as error:
            raise self._damaged() from error
        if done < needed_bytes:
            raise self._damaged()
        if not self._file.direct:
            self._file.forget(offset, done)
        return done

    def _damaged(self) -> StateLostError:
        self._on_damage(self.path)
        return StateLostError(f"{self.path} is damaged.")


def _checksum(data: memoryview) -> int:
    """A CRC-32 of the words' sums, along each page and across the pages. One of the bytes would halve a read's rate."""
    words = np.frombuffer(data, "<u8").reshape(-1, ALIGNMENT // 8)
    return zlib.crc32(words.sum(axis=1).tobytes() + words.sum(axis=0).tobytes())


def _header_bytes(json_bytes: int, chunks: int) -> int:
    return round_up(_PREAMBLE.size + json_bytes + 4 * chunks, ALIGNMENT)


def _write(file: DiskFile, offset: int, data: torch.Tensor) -> None:
    file.write(offset, data)
    if not file.direct:  # the page cache counts against a container's limit, and drops only what is on the disk
        file.sync()
        file.forget(offset, len(data))
