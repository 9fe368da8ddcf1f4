"""Linux's own asynchronous reads, which need no thread and so never wait for Python's lock.

These are `io_submit` and its kin. io_uring would do as well, but containers usually forbid it.
"""

import ctypes
import errno
import itertools
import os
import platform
import struct
import sys
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

CAPACITY = 256  # reads in flight
_IOCB = struct.Struct("=Q12xIQQq16x")  # tag, descriptor, address, size and offset. The operation 0 is a read
_EVENT = struct.Struct("=Q8xq8x")  # tag and result


class _Calls(NamedTuple):
    setup: int
    destroy: int
    submit: int
    getevents: int


_CALLS = {"x86_64": _Calls(206, 207, 209, 208), "aarch64": _Calls(0, 1, 2, 4)}


Request = tuple[int, int, int, int]  # a descriptor, an address, a size and an offset


class Context:
    """A queue in the kernel. Making one raises OSError where the system has none to give."""

    def __init__(self) -> None:
        if sys.platform != "linux" or platform.machine() not in _CALLS:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        self._calls, handle = _CALLS[platform.machine()], ctypes.c_long()
        if _syscall()(self._calls.setup, CAPACITY, ctypes.addressof(handle), 0, 0, 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._handle = handle.value
        self._blocks = ctypes.create_string_buffer(CAPACITY * _IOCB.size)
        first = ctypes.addressof(self._blocks)
        self._pointers = (ctypes.c_long * CAPACITY)(*range(first, first + len(self._blocks), _IOCB.size))
        self._events = ctypes.create_string_buffer(CAPACITY * _EVENT.size)
        # This waits for the reads in flight, as the kernel does by itself when the process ends.
        self.close = weakref.finalize(self, _syscall(), self._calls.destroy, self._handle, 0, 0, 0, 0)
        self.close.atexit = False

    def submit(self, requests: Mapping[int, Request]) -> int:
        """Begin these reads, which have tags, and return how many of the first ones the kernel took."""
        for index, (tag, request) in enumerate(itertools.islice(requests.items(), CAPACITY)):
            _IOCB.pack_into(self._blocks, index * _IOCB.size, tag, *request)
        count = min(len(requests), CAPACITY)
        return max(0, _syscall()(self._calls.submit, self._handle, count, ctypes.addressof(self._pointers), 0, 0))

    def finished(self, wait: bool) -> list[tuple[int, int]]:
        """The tag of each read that has ended, with its bytes or a negative error. A signal cuts the wait short."""
        count = _syscall()(self._calls.getevents, self._handle, wait, CAPACITY, ctypes.addressof(self._events), 0)
        if count < 0 and (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
        return list(_EVENT.iter_unpack(memoryview(self._events)[: max(0, count) * _EVENT.size]))


@cache
def _syscall() -> Any:
    function = ctypes.CDLL(None, use_errno=True).syscall
    function.argtypes, function.restype = [ctypes.c_long] * 6, ctypes.c_long
    return function
