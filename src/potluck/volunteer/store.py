"""A content-addressed store of bases and merged updates. Each chunk is checked as it comes from an untrusted peer."""

import contextlib
import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from potluck.errors import ReadError
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, ProtocolError
from potluck.units import MIB
from potluck.updates.flat_params import Pieces
from potluck.volunteer.chain import link_or_copy
from potluck.volunteer.messages import AskBlob, Blob
from potluck.volunteer.transfer import receive_parts, send_range

CHUNK_BYTES, DIGEST_BYTES = 4 * MIB, 32


def digests_of(path: Path) -> bytes:
    """The SHA-256 of each chunk, one after another."""
    with Pieces(path) as file:
        return b"".join(hashlib.sha256(chunk).digest() for chunk in file.chunks(0, file.size_bytes, CHUNK_BYTES))


def name_of(digests: bytes) -> str:
    return hashlib.sha256(digests).hexdigest()[:32]


def is_name(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", text))


class Store:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._arrival: Arrival | None = None
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        return [path.name for path in self.folder.iterdir() if is_name(path.name)]

    def has(self, blob: Blob) -> bool:
        return (path := self.folder / blob.name).exists() and path.stat().st_size == blob.size_bytes

    def add(self, path: Path) -> Blob:
        """Link a file into the store. It stays where it is, too."""
        digests = digests_of(path)
        blob = Blob(name=name_of(digests), size_bytes=path.stat().st_size)
        if not self.has(blob):
            with Pieces(self.folder / f"{blob.name}.digests", len(digests)) as file:
                file.write_bytes(0, digests)
            partial = self.folder / f"{blob.name}.new"
            partial.unlink(missing_ok=True)
            link_or_copy(path, partial)
            os.replace(partial, self.folder / blob.name)
        return blob

    def keep_only(self, names: Collection[str], at_once: bool = False) -> None:
        """A file that is being sent keeps its disk until that ends, unless it is freed `at_once`."""
        for path in sorted(self.folder.iterdir()):
            if path.stem in names:
                continue
            if at_once and path.stat().st_nlink == 1:
                os.truncate(path, 0)
            path.unlink()

    def arrival(self, blob: Blob) -> "Arrival":
        """Begin a download, or go on with one. There is one at a time."""
        with self._lock:
            if not self._arrival or self._arrival.blob != blob or not self._arrival.path.exists():
                self._arrival = Arrival(self.folder, blob)
            return self._arrival

    def complete(self, arrival: "Arrival") -> None:
        added = self.add(arrival.path)
        with self._lock:
            self._arrival = None
            arrival.path.unlink()
            arrival.digests_path.unlink()
        if added != arrival.blob:
            raise LinkError("an earlier part of the file was damaged")

    def can_give(self, ask: AskBlob) -> bool:
        arrival = self._arrival
        return bool(arrival and arrival.holds(ask)) or (self.folder / ask.name).exists()

    def give(self, link: Link, ask: AskBlob, count: Callable[[int], None] = lambda _: None) -> int:
        """Send a blob's digests and data, even from the middle of its download. Return the bytes sent."""
        try:
            with contextlib.ExitStack() as files:
                with self._lock:
                    paths = self.folder / f"{ask.name}.digests", self.folder / ask.name
                    if self._arrival and self._arrival.holds(ask):
                        paths = self._arrival.digests_path, self._arrival.path
                    digests, data = (files.enter_context(Pieces(path)) for path in paths)
                wanted = range(ask.offset, min(ask.end or data.size_bytes, data.size_bytes))
                sent = send_range(link, digests, range(digests.size_bytes))
                return sent + send_range(link, data, wanted, count=count)
        except (FileNotFoundError, ReadError) as error:
            raise LinkError("it no longer has that file") from error


class Arrival:
    """A blob that is being downloaded into a sparse file, in any order, by several threads."""

    def __init__(self, folder: Path, blob: Blob) -> None:
        self.blob, self.path, self.digests_path = blob, folder / f"{blob.name}.partial", folder / f"{blob.name}.awaited"
        self.chunks = -(-blob.size_bytes // CHUNK_BYTES)
        self.held: set[int] = set()  # the chunks that have been checked
        self._digests = b""
        self._learning = threading.Lock()
        self._is_resumed = self.path.exists()
        Pieces(self.path, blob.size_bytes, keep=True).close()
        with contextlib.suppress(FileNotFoundError, ProtocolError):
            self._learn(self.digests_path.read_bytes())

    def holds(self, ask: AskBlob) -> bool:
        wanted = range(ask.offset // CHUNK_BYTES, -(-(ask.end or self.blob.size_bytes) // CHUNK_BYTES))
        return ask.name == self.blob.name and 0 < len(wanted) <= len(self.held) and self.held.issuperset(wanted)

    def missing(self, chunks: range) -> range:
        """These chunks, from the first that is not held."""
        return range(next((one for one in chunks if one not in self.held), chunks.stop), chunks.stop)

    def ask(self, chunks: range, version: int, patient: bool = True) -> AskBlob:
        end = min(self.blob.size_bytes, chunks.stop * CHUNK_BYTES)
        return AskBlob(
            name=self.blob.name, offset=chunks.start * CHUNK_BYTES, version=version, end=end, patient=patient
        )

    def take(self, link: Link, ask: AskBlob, patience_s: float | None, on_chunk: Callable[[], None]) -> None:
        """Ask for some chunks and keep the sound ones. The sender has `patience_s` to begin, and twice that in all."""
        deadline = time.monotonic() + 2 * (patience_s or math.inf)
        link.send(ask)
        self._learn(b"".join(data for data, _ in receive_parts(link, self.chunks * DIGEST_BYTES, patience_s)))
        with Pieces(self.path, self.blob.size_bytes, keep=True) as file:
            for start in range(ask.offset, ask.end, CHUNK_BYTES):
                chunk, offset, digest = start // CHUNK_BYTES, start, hashlib.sha256()
                for data, _ in receive_parts(link, min(CHUNK_BYTES, ask.end - start)):
                    if chunk not in self.held:
                        file.write_bytes(offset, data)
                    digest.update(data)
                    offset += len(data)
                    if time.monotonic() > deadline:
                        raise LinkError("it is too slow")
                if not self._digests.startswith(digest.digest(), chunk * DIGEST_BYTES):
                    raise ProtocolError("it sent a file with a wrong hash")
                self.held.add(chunk)
                on_chunk()

    def _learn(self, digests: bytes) -> None:
        """Take note of the blob's digests, and find the chunks that an earlier attempt left."""
        if name_of(digests) != self.blob.name:
            raise ProtocolError("it sent another file")
        with self._learning:
            if self._digests:
                return
            self.digests_path.write_bytes(digests)
            found = digests_of(self.path) if self._is_resumed else b""
            for at in range(0, len(found), DIGEST_BYTES):
                if digests.startswith(found[at : at + DIGEST_BYTES], at):
                    self.held.add(at // DIGEST_BYTES)
            self._digests = digests
