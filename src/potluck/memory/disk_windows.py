"""Direct transfers on Windows, where a handle gets that mode when it is opened, and serves one thread at a time."""

import ctypes
import msvcrt
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

assert sys.platform == "win32"  # for mypy: elsewhere, importing msvcrt has failed

_GENERIC_READ, _GENERIC_WRITE = 0x80000000, 0x40000000
_FILE_SHARE_ALL = 7  # reading, writing and deleting, which a temporary file's first handle does when it closes
_FILE_FLAG_NO_BUFFERING = 0x20000000
_INVALID_HANDLE = -1


class DirectHandles:
    """More handles to an open file, which bypass the page cache: one for each transfer under way."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._all: list[IO[bytes]] = []
        self._idle = [self._reopen()]

    @contextmanager
    def borrowed(self) -> Iterator[IO[bytes]]:
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = self._reopen()
        try:
            yield handle
        finally:
            self._idle.append(handle)

    def close(self) -> None:
        for handle in self._all:
            handle.close()

    def _reopen(self) -> IO[bytes]:
        writable = self._file.writable()
        access = _GENERIC_READ | _GENERIC_WRITE if writable else _GENERIC_READ
        first = msvcrt.get_osfhandle(self._file.fileno())
        handle = _reopen_file()(first, access, _FILE_SHARE_ALL, _FILE_FLAG_NO_BUFFERING)
        if handle == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        file = os.fdopen(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "r+b" if writable else "rb", buffering=0)
        self._all.append(file)
        return file


@cache
def _reopen_file() -> Any:
    function = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
    function.argtypes = [ctypes.c_ssize_t, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32]
    function.restype = ctypes.c_ssize_t
    return function
