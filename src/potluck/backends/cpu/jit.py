"""Compiling kernels once, and running them on torch's threads.

A kernel takes a job: an array of integers (sizes and addresses) whose first item counts the tasks taken. Every
thread runs the kernel and takes tasks until none is left, so a thread that was interrupted delays nobody.
"""

import ctypes
import hashlib
import os
import struct
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from potluck.backends.cpu.vectors import FLOAT, I64
from potluck.cache import cache_folder


class Kernel:
    """`function(job)`, compiled. Kernels made from one function must differ in `variant`."""

    def __init__(self, function: Callable[[Any], None], variant: str = "") -> None:
        self._compiled = _compile(function, variant)
        self._address = self._compiled.address
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)

    def run(self, *fields: int) -> None:
        """Run on every thread, with `fields` as job[1], job[2] and so on."""
        job = _job(fields)
        threads = torch.get_num_threads()
        if parallel := _openmp():
            parallel(self._address, job, threads, 0)
            return
        helpers = [_helpers().submit(self._call, job) for _ in range(threads - 1)]
        try:
            self._call(job)
        finally:
            for helper in helpers:
                helper.result()

    def run_alone(self, *fields: int) -> None:
        """Run on this thread, for work that takes less time than waking the others."""
        self._call(_job(fields))


def _job(fields: tuple[int, ...]) -> Any:
    count = len(fields) + 1
    return (ctypes.c_int64 * count).from_buffer_copy(struct.pack(f"{count}q", 0, *fields))


@cache
def _openmp() -> Any:
    """The entry to torch's OpenMP threads, if it has one. A second pool would fight the first as both spin idle."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@contextmanager
def sleeping_when_idle() -> Iterator[None]:
    """Idle OpenMP threads spin for milliseconds, on cores that reading the disk could use.

    GNU OpenMP fixes that time at start-up, but all but stops spinning while it has more threads than the machine has
    processors. So a passing thread keeps a team of them, asleep after running `free(NULL)`.
    """
    with ThreadPoolExecutor(1, "potluck-idle") as owner:
        if sys.platform == "linux" and (parallel := _openmp()):
            owner.submit(parallel, ctypes.CDLL(None).free, None, len(os.sched_getaffinity(0)) + 1, 0).result()
        yield


def rest_threads() -> None:
    """Stop this thread's OpenMP team from spinning, when the next work is another process's."""
    if _openmp() and (pause := _pause()):
        pause(1)  # omp_pause_soft


@cache
def _pause() -> Any:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "potluck-kernel")


@cache
def _source_digest() -> str:
    """numba notices edits to a kernel's own file only, and its building blocks are in others."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + numba.__version__.encode()).hexdigest()[:16]


def _compile(function: Callable[[Any], None], variant: str) -> Any:
    signature = types.void(types.CPointer(types.int64))
    options = {"error_model": "numpy", "_nrt": False}
    function.__qualname__ = f"{function.__name__}_{variant}"  # names the cache's files
    previous = numba.config.CACHE_DIR
    folder = cache_folder() / "kernels" / _source_digest()
    numba.config.CACHE_DIR = str(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return numba.cfunc(signature, cache=True, **options)(function)
    except Exception:
        # A cache that is unwritable or damaged fails in many ways. A fault in the kernel itself is raised again here.
        for path in folder.glob(f"*/*.{function.__qualname__}-*"):
            path.unlink(missing_ok=True)
        return numba.cfunc(signature, **options)(function)
    finally:
        numba.config.CACHE_DIR = previous


@intrinsic
def next_task(typing_context: Any, job: Any) -> Any:
    """The number of a task that no other thread has."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], I64(1), "monotonic")

    return types.int64(job), generate


@intrinsic
def floats(typing_context: Any, address: Any) -> Any:
    """An address as a pointer to float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], FLOAT.as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic(prefer_literal=True)
def stack_floats(typing_context: Any, count: Any) -> Any:
    """The address of `count` (a constant) float32 values on this thread's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = cgutils.alloca_once(builder, FLOAT, size=count.literal_value)
        slot.align = 64
        return builder.ptrtoint(slot, I64)

    return types.int64(count), generate
