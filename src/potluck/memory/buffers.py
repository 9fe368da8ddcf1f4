"""Page-aligned memory that goes back to the system as soon as it is dropped."""

import contextlib
import mmap
import sys

import torch

from potluck.units import MIB, round_up

ALIGNMENT = 4096  # of the address, offset and length of a direct read
_HUGE_PAGE = 2 * MIB


def allocate(size_bytes: int) -> torch.Tensor:
    """Bytes on huge pages if possible. A direct read into those is a few large requests, not many small ones."""
    if sys.platform == "win32":
        return torch.frombuffer(mmap.mmap(-1, size_bytes), dtype=torch.uint8)
    huge_bytes = size_bytes // _HUGE_PAGE * _HUGE_PAGE if sys.platform == "linux" else 0
    memory = mmap.mmap(-1, size_bytes + (_HUGE_PAGE if huge_bytes else 0), flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = round_up(whole.data_ptr(), _HUGE_PAGE) - whole.data_ptr() if huge_bytes else 0
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)  # a huge page over either end would hold more than was asked for
            if huge_bytes:
                memory.madvise(mmap.MADV_HUGEPAGE, start, huge_bytes)
    return whole[start : start + size_bytes]


def span_bytes(offset: int, size_bytes: int) -> int:
    """The length of the aligned range that covers these bytes of a file."""
    return round_up(offset % ALIGNMENT + size_bytes, ALIGNMENT)
