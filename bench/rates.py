"""The machine's own limits, measured without potluck's code."""

import mmap
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

_READ_BYTES = 16 << 20


def disk_rate(files: Sequence[Path]) -> float:
    """Bytes a second over whole files, with nothing else running: direct reads of 16 MiB into huge pages."""
    buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    size, start = 0, time.perf_counter()
    for path in files:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        size += sum(os.preadv(descriptor, [buffer], offset) for offset in range(0, path.stat().st_size, _READ_BYTES))
        os.close(descriptor)
    return size / (time.perf_counter() - start)


def ram_rate() -> float:
    """Bytes a second, for torch's sum over 1 GiB of huge pages."""
    memory = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    values = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    return len(memory) / _best(values.sum)


def gemm_rate() -> float:
    """FLOP/s of torch's float32 GEMM."""
    square = torch.ones(2048, 2048)
    return 2 * 2048**3 / _best(lambda: square @ square)


def _best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
