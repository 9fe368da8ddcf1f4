"""Reading and writing files around the page cache, which would count against a container's limit."""

import contextlib
import errno
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch

from potluck.backends.generic.quantise import dequantise
from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import Bytes, StoredTensor
from potluck.errors import ReadError
from potluck.memory.buffers import ALIGNMENT, allocate, span_bytes
from potluck.units import MIB

_MADE_BYTES = MIB  # of a recipe's, at a time
_CACHED_BYTES = 32 * MIB  # written and not yet flushed


class DiskFile:
    """An unbuffered file that threads can share. While it is direct, buffers and offsets must be aligned."""

    def __init__(self, file: IO[bytes], direct: bool) -> None:
        self._file = file
        self._lock = threading.Lock()
        self.direct = False
        self.set_direct(direct)

    def set_direct(self, direct: bool) -> None:
        """Bypass the page cache, if the system and the file system can."""
        if sys.platform == "win32":
            return
        import fcntl

        with contextlib.suppress(OSError):
            if sys.platform == "darwin":
                fcntl.fcntl(self._file, fcntl.F_NOCACHE, int(direct))
            else:
                flags = fcntl.fcntl(self._file, fcntl.F_GETFL) & ~os.O_DIRECT
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
            self.direct = direct

    def read(self, offset: int, into: torch.Tensor, needed_bytes: int) -> int:
        """Read into a tensor of bytes until at least `needed_bytes` are there, or the file ends."""
        view, done = into.numpy().data, 0
        while done < needed_bytes and (count := self._transfer(view[done:], offset + done, write=False)):
            done += count
        return done

    def write(self, offset: int, data: torch.Tensor) -> None:
        view, done = data.numpy().data, 0
        while done < len(view):
            done += self._transfer(view[done:], offset + done, write=True)

    def forget(self, offset: int, size_bytes: int) -> None:
        """Drop a range from the page cache."""
        if sys.platform == "linux":
            os.posix_fadvise(self._file.fileno(), offset, size_bytes, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _transfer(self, view: memoryview, offset: int, write: bool) -> int:
        if not hasattr(os, "preadv"):
            with self._lock:
                self._file.seek(offset)
                return self._file.write(view) if write else self._file.readinto(view)  # type: ignore[attr-defined]
        transfer, direct = os.pwritev if write else os.preadv, self.direct
        try:
            return transfer(self._file.fileno(), [view], offset)
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
        self.set_direct(False)  # some file systems accept the flag and then refuse the transfer
        return transfer(self._file.fileno(), [view], offset)


@contextlib.contextmanager
def write_streaming(path: Path, anew: bool = True) -> Iterator[Callable[[int, torch.Tensor], None]]:
    """A file, as a function that writes any tensor at any offset. It is on the disk once the block ends."""
    with path.open("wb" if anew else "r+b", buffering=0) as raw:
        file, cached_bytes = DiskFile(raw, direct=False), 0

        def write(offset: int, tensor: torch.Tensor) -> None:
            nonlocal cached_bytes
            file.write(offset, tensor.contiguous().view(-1).view(torch.uint8))
            if (cached_bytes := cached_bytes + tensor.nbytes) >= _CACHED_BYTES:
                file.sync()
                file.forget(0, 0)
                cached_bytes = 0

        yield write
        file.sync()
        file.forget(0, 0)


class Reader:
    """Reads tensors in place from a checkpoint's files, and counts the bytes."""

    def __init__(self) -> None:
        self.bytes_read, self.waited_s = 0, 0.0  # the time is that for which computing has stood still
        self.direct = True
        self._files: dict[tuple[Path, bool], DiskFile] = {}
        self._lock = threading.Lock()

    def read_into(self, stored: StoredTensor, buffer: torch.Tensor) -> torch.Tensor:
        """Read through an aligned buffer of at least `span_bytes`, and return the part of it that is the tensor."""
        if stored.recipe:
            return self._make(stored, buffer[: stored.size_bytes], self._read_aside)
        skip, size = stored.offset % ALIGNMENT, stored.size_bytes
        span = buffer[: span_bytes(stored.offset, size)]
        file = self._read(stored, self.direct, stored.offset - skip, span, skip + size)
        if not file.direct:
            file.forget(stored.offset - skip, len(span))
        data = span[skip : skip + size]
        # Writers pad a header to 8 bytes, but old ones did not, and torch cannot view a misaligned address.
        if shift := skip % stored.format.alignment:
            array = span.numpy()
            array[skip - shift : skip - shift + size] = array[skip : skip + size]
            data = span[skip - shift : skip - shift + size]
        return data

    def read_small(self, stored: StoredTensor) -> torch.Tensor:
        """A tensor of a few KB, such as a norm or one row of an embedding. These go through the page cache."""
        data = torch.empty(stored.size_bytes, dtype=torch.uint8)
        if stored.recipe:
            self._make(stored, data, lambda one: self.read_small(_as_bytes(one)).numpy())
        else:
            self._read(stored, False, stored.offset, data, len(data))
        if stored.format.quantised:
            return dequantise(data, stored.format, torch.float32).view(stored.shape)
        return data.view(getattr(torch, stored.format.name)).view(stored.shape)

    def choose_mode(self, samples: Sequence[StoredTensor]) -> float:
        """Time direct against buffered reads, each on its own samples. Keep the better, and return its rate."""
        buffer = allocate(max(span_bytes(sample.offset, sample.size_bytes) for sample in samples)).zero_()
        rates: dict[bool, list[float]] = {True: [], False: []}
        for index, sample in enumerate(samples):
            self.direct = index % 2 == 0
            self._open(sample.path, False).forget(sample.offset, sample.size_bytes)
            start = time.perf_counter()
            self.read_into(sample, buffer)
            rates[self.direct].append(sample.size_bytes / (time.perf_counter() - start))
        # Buffered reads also cost a core that the kernels could use, and disks are noisy: they must win every time.
        self.direct = len(rates[False]) < 3 or min(rates[False]) < 1.25 * max(rates[True])
        return statistics.median(rates[self.direct])

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files.clear()

    def _make(self, stored: StoredTensor, into: torch.Tensor, read: Callable[[StoredTensor], Bytes]) -> torch.Tensor:
        assert stored.recipe
        recipe, units, target = stored.recipe, stored.units(), into.numpy()
        step = max(1, _MADE_BYTES // recipe.unit_bytes)
        for first in units[::step]:
            count, start = min(step, units.stop - first), first * recipe.unit_bytes - stored.offset
            made = recipe.make(first, count, [read(one) for one in recipe.inputs(first, count)])
            if 0 <= start <= len(target) - made.size:
                np.copyto(target[start : start + made.size].reshape(made.shape), made)
            else:
                target[max(0, start) : start + made.size] = made.ravel()[max(0, -start) : len(target) - start]
        return into

    def _read_aside(self, stored: StoredTensor) -> Bytes:
        size_bytes = span_bytes(stored.offset, stored.size_bytes)
        room = torch.from_numpy(np.empty(size_bytes + ALIGNMENT, np.uint8))
        return self.read_into(stored, room[-room.data_ptr() % ALIGNMENT :]).numpy()

    def _open(self, path: Path, direct: bool) -> DiskFile:
        with self._lock:
            if (path, direct) not in self._files:
                self._files[path, direct] = DiskFile(path.open("rb", buffering=0), direct)
            return self._files[path, direct]

    def _read(self, stored: StoredTensor, direct: bool, offset: int, into: torch.Tensor, needed_bytes: int) -> DiskFile:
        try:
            file = self._open(stored.path, direct)
            count = file.read(offset, into, needed_bytes)
        except OSError as error:
            raise ReadError(f"cannot read {stored.path}: {error.strerror}.") from error
        if count < needed_bytes:
            raise ReadError(f"{stored.path} became shorter while it was in use. Restore it and start again.")
        with self._lock:
            self.bytes_read += count
        return file


def _as_bytes(stored: StoredTensor) -> StoredTensor:
    return StoredTensor(stored.name, (stored.size_bytes,), DTYPES["U8"], stored.path, stored.offset)
