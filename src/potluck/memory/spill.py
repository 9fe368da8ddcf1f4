"""A file for state that does not fit in memory. It has no name, so not even `kill -9` leaves it behind."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from potluck.cache import cache_folder
from potluck.errors import PotluckError
from potluck.memory.buffers import ALIGNMENT, allocate
from potluck.memory.disk_file import DiskFile
from potluck.units import round_up

_ADVICE = "set POTLUCK_CACHE to a folder on another disk, or raise --ram"


class SpillFile:
    """Numbered extents of equal size, which are read and written through one buffer."""

    def __init__(self, extent_bytes: int) -> None:
        self._extent_bytes = round_up(extent_bytes, ALIGNMENT)
        self._file = open_spill()
        self.buffer = allocate(self._extent_bytes)
        self._free: list[int] = []
        self._count = 0

    def new_extent(self) -> int:
        if not self._free:
            self._free.append(self._count)
            self._count += 1
        return self._free.pop()

    def free(self, extent: int) -> None:
        self._free.append(extent)

    def read(self, extent: int, stop: int, start: int = 0) -> torch.Tensor:
        """Some of an extent's bytes. They are valid until the next read or write."""
        self._load(extent, start - start % ALIGNMENT, round_up(stop, ALIGNMENT), self.buffer)
        return self.buffer[start:stop]

    def write(self, extent: int, offset: int, data: torch.Tensor) -> None:
        """Write bytes from any device at `offset`. What follows them in the extent is lost."""
        start, end = offset - offset % ALIGNMENT, offset + len(data)
        if start < offset:
            self._load(extent, start, start + ALIGNMENT, self.buffer)
        self.buffer[offset:end] = data
        self.write_from(extent, self.buffer, offset, end)

    def read_into(self, extent: int, memory: torch.Tensor, size_bytes: int) -> None:
        """The start of an extent, straight into aligned memory. Any thread may."""
        self._load(extent, 0, round_up(size_bytes, ALIGNMENT), memory)

    def write_from(self, extent: int, memory: torch.Tensor, start: int, stop: int) -> None:
        """Part of an extent, from aligned memory that holds all of it up to there. Any thread may."""
        start -= start % ALIGNMENT
        with explained():
            self._file.write(extent * self._extent_bytes + start, memory[start : round_up(stop, ALIGNMENT)])

    def close(self) -> None:
        self._file.close()

    def _load(self, extent: int, start: int, end: int, memory: torch.Tensor) -> None:
        with explained():
            if self._file.read(extent * self._extent_bytes + start, memory[start:end], end - start) < end - start:
                raise OSError(errno.EIO, "the file is shorter than what was written")


def spill_folder() -> Path:
    return cache_folder() / "spill"


def open_spill() -> DiskFile:
    folder = spill_folder()
    with explained():
        folder.mkdir(parents=True, exist_ok=True)
        if is_in_memory(folder):
            raise PotluckError(f"cannot spill to {folder}, which is itself in memory (tmpfs): {_ADVICE}.")
        return DiskFile(tempfile.TemporaryFile(dir=folder, buffering=0), direct=True)


@contextmanager
def explained() -> Iterator[None]:
    """Turn a spill file's failure into advice."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise PotluckError(
                f"the disk of {spill_folder()} is full, and what does not fit in memory spills there. "
                f"Free space, {_ADVICE}."
            ) from error
        raise PotluckError(f"cannot spill to {spill_folder()} ({error.strerror}): {_ADVICE}.") from error


def is_in_memory(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")
