"""Reading and writing in the background, so that the disk works while the processor does."""

import errno
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from potluck.memory.buffer_pool import pages
from potluck.memory.disk_file import DiskFile


class Transfers:
    """Asynchronous I/O of tensors with pages of their own. A failure is an OSError in the call that waits for it."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._readers = ThreadPoolExecutor(2, "potluck-fetch")
        self._writer = ThreadPoolExecutor(1, "potluck-write")  # only one, so that writes land in order
        self._writing: deque[tuple[Future[None], int]] = deque()
        self._writing_bytes = 0

    def write(self, file: DiskFile, offset: int, tensor: torch.Tensor) -> Future[None]:
        """Queue a tensor that will not be changed. This waits while more than the limit is queued."""
        buffer = pages(tensor)
        while self._writing and (self._writing[0][0].done() or self._writing_bytes + len(buffer) > self._limit_bytes):
            self._finish_one()
        future = self._writer.submit(file.write, offset, buffer)
        self._writing.append((future, len(buffer)))
        self._writing_bytes += len(buffer)
        return future

    def read(
        self, file: DiskFile, offset: int, into: torch.Tensor, after: Future[None] | None = None
    ) -> Future[torch.Tensor]:
        buffer = pages(into)

        def work() -> torch.Tensor:
            if after:
                after.result()
            if file.read(offset, buffer, into.nbytes) < into.nbytes:
                raise OSError(errno.EIO, "the file is shorter than what was written")
            return into

        return self._readers.submit(work)

    def drain(self) -> None:
        while self._writing:
            self._finish_one()

    def close(self) -> None:
        """Abandon what has not begun."""
        self._writer.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def _finish_one(self) -> None:
        future, size_bytes = self._writing[0]
        future.result()
        self._writing.popleft()
        self._writing_bytes -= size_bytes
