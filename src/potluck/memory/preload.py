"""Reading weights while torch and transformers are imported, which takes seconds and leaves the disk idle.

A start stores which slabs of tiles it kept in RAM. The next start of the same job reads those, and its pagers adopt
the ones that they would have read themselves. A slab is known by the ranges of files that it holds, so an outdated
list wastes some reading and cannot supply wrong bytes.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

from potluck import cache
from potluck.memory.buffers import allocate_pages
from potluck.memory.disk_file import DiskFile

Extent = tuple[str, int, int]  # a file, and an aligned offset and size
Slab = tuple[Extent, ...]


class Preload:
    """The slabs of the job named `key`, up to `limit_bytes`."""

    def __init__(self, key: str = "", limit_bytes: int = 0) -> None:
        self.held_bytes = 0  # read, and not yet taken
        self._key = f"resident slabs of {key}"
        self._limit_bytes = limit_bytes
        self._slabs: dict[Slab, memoryview] = {}
        self._versions: dict[str, tuple[int, ...]] = {}  # of each file, before it was read

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Read on another thread for as long as the block takes."""
        stop = threading.Event()
        thread = threading.Thread(target=self._read, args=[stop], name="potluck-preload")
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def take(self, slab: Slab) -> memoryview | None:
        """A slab's bytes, if they were read and its files have not changed since."""
        memory = self._slabs.pop(slab, None)
        if memory is None:
            return None
        self.held_bytes -= len(memory)
        return memory if all(_version(path) == self._versions[path] for path, _, _ in slab) else None

    def discard(self) -> None:
        """Free what nobody took."""
        self._slabs.clear()
        self.held_bytes = 0

    def remember(self, resident: Sequence[Slab]) -> None:
        if self._limit_bytes > 0:
            cache.store("starts", self._key, resident)

    def _read(self, stop: threading.Event) -> None:
        files: dict[str, DiskFile] = {}
        # A file that is gone or cannot be read is reported by the pager, if it is still needed.
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            for extents in cache.recall("starts", self._key) or ():
                slab: Slab = tuple(map(tuple, extents))
                slab_bytes = sum(size_bytes for _, _, size_bytes in slab)
                if stop.is_set() or self.held_bytes + slab_bytes > self._limit_bytes:
                    return
                memory = allocate_pages(slab_bytes)
                start = 0
                for path, offset, size_bytes in slab:
                    if path not in files:
                        self._versions[path] = _version(path)
                        files[path] = DiskFile(opened.enter_context(open(path, "rb", buffering=0)), direct=True)
                        opened.callback(files[path].close)
                    needed_bytes = min(size_bytes, self._versions[path][0] - offset)  # the last page may be partial
                    files[path].read(offset, memory[start : start + size_bytes], needed_bytes)
                    files[path].forget(offset, size_bytes)
                    start += size_bytes
                self._slabs[slab] = memory
                self.held_bytes += slab_bytes


def _version(path: str) -> tuple[int, ...]:
    """A file's size, and what else changes when it is written to or replaced."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
