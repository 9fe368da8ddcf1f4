"""The parts of a pool's model that one machine needs.

A mirror is a folder that looks like the model's, but whose files are sparse where nothing was fetched. Where the
machine has a whole copy, the files are links to that. A ledger lists the chunks that have matched the host's hashes.
They are hashed again whenever their file is not as the ledger last saw it, which both resumes and repairs.
"""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from potluck.cache import digest, disk_bytes, file_stamp, write_whole
from potluck.checkpoint import hub
from potluck.checkpoint.gguf import sets
from potluck.checkpoint.gguf.model import GgufModel
from potluck.checkpoint.packed.floats import NF4_STATE
from potluck.checkpoint.safetensors import MAX_JSON_BYTES, index_file
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import PotluckError, UsageError
from potluck.memory.disk_file import DiskFile
from potluck.net.membership import messages
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import CHUNK_BYTES, CHUNKS_AT_ONCE, WEIGHTS_KINDS, Description, expect
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, ProtocolError
from potluck.progress import Progress
from potluck.units import format_size

VERSION = 1
_HUB_THREADS = 3
FETCHING_BYTES = 2 * _HUB_THREADS * CHUNK_BYTES  # of memory


def weights_in(copy: Path | None, description: Description) -> dict[str, Path]:
    """The files of weights in a model's folder or behind a GGUF file, if they all have the right sizes."""
    files = [file for file in description.files if file.name.endswith(WEIGHTS_KINDS)]
    if not copy:
        return {}
    paths = [copy.absolute() / file.name for file in files] if copy.is_dir() else sets.find_here(copy.absolute())
    sizes = [path.stat().st_size for path in paths if path.is_file()]
    same = sizes == [file.size_bytes for file in files] and len(sizes) == len(paths)
    return {file.name: path for file, path in zip(files, paths, strict=True)} if same else {}


class Mirror:
    """A sparse copy of a model, which processes may share."""

    def __init__(self, description: Description, parent: Path, local: Path | None, dialer: Dialer) -> None:
        if not local and description.revision:
            local = hub.cached_copy(description.name, description.revision)
        self.description, self._dialer = description, dialer
        self.local = weights_in(local, description)
        self.folder = parent / digest(repr((description.fingerprint, description.files, self.local)))
        self._numbers = {self.folder / file.name: number for number, file in enumerate(description.files)}
        self._from_hub = bool(description.revision)
        self._link: Link | None = None
        with self._locked():
            for path, file in zip(self._numbers, description.files, strict=True):
                if os.path.lexists(path):
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                if file.name in self.local:
                    path.symlink_to(self.local[file.name])
                else:
                    path.touch()

    def capacity_bytes(self) -> int:
        """The size that its files could grow to on this disk."""
        weights = sum(file.size_bytes for file in self.description.files) if self.local else 0
        return shutil.disk_usage(self.folder).free + weights + sum(map(disk_bytes, self._numbers))

    def fetch_settings(self, with_tokenizer: bool, progress: Progress) -> None:
        """Fetch all that it takes to open the model: its small files, and the headers of the others."""
        if parts := [path for path in self._numbers if path.suffix == sets.SUFFIX]:
            GgufModel(parts, lambda path: (self._size(path), partial(self._fetch_and_read, path, progress)))
            return
        shards = [path for path in self._numbers if path.suffix in WEIGHTS_KINDS]
        small = [path for path in self._numbers if path not in shards]
        small = [path for path in small if with_tokenizer or path.name.endswith(("config.json", "index.json"))]
        self._fetch([*((path, 0, self._size(path)) for path in small), *((path, 0, 8) for path in shards)], progress)
        headers = [min(int.from_bytes(read_at(path, 0, 8), "little"), MAX_JSON_BYTES) for path in shards]
        self._fetch([(path, 8, size) for path, size in zip(shards, headers, strict=True)], progress)
        self.fetch((one for path in shards for one in index_file(path) if one.name.endswith(NF4_STATE)), progress)

    def fetch(self, tensors: Iterable[StoredTensor], progress: Progress) -> None:
        extents = [(one.path, one.offset, one.size_bytes) for tensor in tensors for one in tensor.extents()]
        self._fetch(extents, progress)

    def _fetch_and_read(self, path: Path, progress: Progress, offset: int, size_bytes: int) -> bytes:
        self._fetch([(path, offset, size_bytes)], progress)
        return read_at(path, offset, size_bytes)

    def _fetch(self, extents: Sequence[tuple[Path, int, int]], progress: Progress) -> None:
        step = self.description.chunk_bytes
        wanted: dict[Path, set[int]] = {}
        for path, offset, size_bytes in extents:
            end = min(offset + size_bytes, self._size(path))
            wanted.setdefault(path, set()).update(range(offset // step, -(-end // step)))
        lacking = {path: sorted(chunks - self._ledger(path)[0]) for path, chunks in wanted.items()}
        done = 0
        total = sum(self._extent(path, chunk)[1] for path in lacking for chunk in lacking[path])
        task = f"{'Checking' if self.local else 'Downloading'} part of {self.description.name}"
        try:
            for path, chunks in lacking.items():
                for start in range(0, len(chunks), CHUNKS_AT_ONCE):
                    progress(task, done, total)
                    batch = chunks[start : start + CHUNKS_AT_ONCE]
                    with self._locked():
                        self._fetch_batch(path, batch)
                    done += sum(self._extent(path, chunk)[1] for chunk in batch)
                    progress(task, done, total)
        except LinkError as error:
            raise LinkError(f"cannot fetch the model's files from the host: {error}. What came is kept.") from error
        finally:
            if self._link:
                self._link.close()
            self._link = None

    def _fetch_batch(self, path: Path, chunks: Sequence[int]) -> None:
        """Make chunks match the host's hashes. Try the disk, then the hub, and then the host."""
        good, doubtful = self._ledger(path)
        if not (chunks := [chunk for chunk in chunks if chunk not in good]):
            return
        if not self._link:
            stream = self._dialer.open("files", edition=self.description.edition)
            self._link = Link(stream, payload_bytes=self.description.chunk_bytes)
        link = self._link
        if not path.is_symlink() and path.stat().st_size != self._size(path):
            os.truncate(path, self._size(path))
        link.send(messages.AskHashes(file=self._numbers[path], chunks=tuple(chunks)))
        here = chunks if path.is_symlink() else [chunk for chunk in chunks if chunk in doubtful]
        found = {chunk: _hash(read_at(path, *self._extent(path, chunk))) for chunk in here}
        found |= self._from_the_hub(path, [chunk for chunk in chunks if chunk not in found])
        expected = expect(link.inbox.get().message, messages.Hashes).digests
        if len(expected) != len(chunks):
            raise ProtocolError("it sent the wrong number of hashes")
        wrong = {chunk: own for chunk, own in zip(chunks, expected, strict=True) if found.get(chunk) != own}
        if wrong and path.is_symlink():
            raise UsageError(
                f"{os.readlink(path)} differs from the pool's model, {self.description.name}. It is another version, "
                "or damaged. Move it away or leave it out, and what is needed will be fetched."
            )
        for chunk in wrong:
            link.send(messages.AskChunk(file=self._numbers[path], chunk=chunk))
        for chunk, own in wrong.items():
            envelope = link.inbox.get()
            expect(envelope.message, messages.Piece)
            if _hash(envelope.payload) != own or len(envelope.payload) != self._extent(path, chunk)[1]:
                raise PotluckError(f"the host's {path.name} has changed since it was hashed. Restart the host.")
            write_at(path, self._extent(path, chunk)[0], envelope.payload)
        with path.open("rb", buffering=0) as raw:
            file = DiskFile(raw, direct=False)
            file.sync()
            file.forget(0, 0)  # the page cache counts against a container's limit
        record = {"version": VERSION, "stamp": self._stamp(path), "good": sorted({*good, *chunks})}
        write_whole(self._ledger_path(path), json.dumps(record | {"doubtful": sorted(doubtful - {*chunks})}))

    def _from_the_hub(self, path: Path, chunks: Sequence[int]) -> dict[int, str]:
        """Download chunks from the hub, which spares the host's uplink. Return the hashes of those that came."""
        name, revision = self.description.name, self.description.revision or ""
        if not (self._from_hub and chunks and path.suffix in WEIGHTS_KINDS):
            return {}

        def download(chunk: int) -> str:
            offset, size_bytes = self._extent(path, chunk)
            data = hub.read_range(name, revision, path.relative_to(self.folder).as_posix(), offset, size_bytes)
            write_at(path, offset, data)
            return _hash(data)

        try:
            with ThreadPoolExecutor(_HUB_THREADS) as threads:
                return dict(zip(chunks, threads.map(download, chunks), strict=True))
        except PotluckError:
            warnings.warn(f"cannot download {name} from the hub. Asking the host instead.", stacklevel=1)
            self._from_hub = False
            return {}

    def _ledger(self, path: Path) -> tuple[set[int], set[int]]:
        """The chunks that are verified, and those that once were."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._ledger_path(path).read_bytes())
            good, doubtful = set(record["good"]), set(record["doubtful"])
            same = record["version"] == VERSION and record["stamp"] == self._stamp(path)
            return (good, doubtful) if same else (set(), good | doubtful)
        return set(), set()

    def _ledger_path(self, path: Path) -> Path:
        return self.folder / ".ledger" / f"{self._numbers[path]}.json"

    def _stamp(self, path: Path) -> list[Any]:
        return [self.description.edition, self.description.chunk_bytes, *file_stamp(path)]

    def _size(self, path: Path) -> int:
        return self.description.files[self._numbers[path]].size_bytes

    def _extent(self, path: Path, chunk: int) -> tuple[int, int]:
        offset = chunk * self.description.chunk_bytes
        return offset, min(self.description.chunk_bytes, self._size(path) - offset)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / ".lock"):
                yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            size = format_size(sum(file.size_bytes for file in self.description.files))
            cause = f"the disk is full, and they may take up to {size}" if full else error.strerror
            raise PotluckError(f"cannot keep the model's files in {self.folder.parent}: {cause}.") from error


def _hash(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


def read_at(path: Path, offset: int, size_bytes: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), size_bytes, offset)


def write_at(path: Path, offset: int, data: bytes | bytearray) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
