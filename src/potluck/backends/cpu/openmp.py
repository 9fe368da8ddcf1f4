"""Finding torch's OpenMP: GNU's on Linux, LLVM's on macOS and Intel's on Windows."""

import ctypes
import sys
from functools import cache
from typing import Any

import torch
from llvmlite import binding

from potluck.backends.cpu.loader import new_engine

_PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# GNU's entry in terms of Intel's, which passes two numbers of its own to each thread before the arguments.
_ADAPTER = r"""
@source = private constant [23 x i8] c";unknown;unknown;0;0;;\00"
@location = private constant { i32, i32, i32, i32, ptr } { i32 0, i32 2, i32 0, i32 22, ptr @source }

declare i32 @__kmpc_global_thread_num(ptr)
declare void @__kmpc_push_num_threads(ptr, i32, i32)
declare void @__kmpc_fork_call(ptr, i32, ptr, ...)

define private void @task(ptr %thread, ptr %team_thread, ptr %function, ptr %argument) {
  call void %function(ptr %argument)
  ret void
}

define void @parallel(ptr %function, ptr %argument, i32 %threads, i32 %flags) {
  %thread = call i32 @__kmpc_global_thread_num(ptr @location)
  call void @__kmpc_push_num_threads(ptr @location, i32 %thread, i32 %threads)
  call void (ptr, i32, ptr, ...) @__kmpc_fork_call(ptr @location, i32 2, ptr @task, ptr %function, ptr %argument)
  ret void
}
"""


@cache
def find(name: str) -> Any:
    """A function of torch's OpenMP, or None."""
    try:
        # Only Windows does not search a library's dependencies. torch has loaded this one, so it is found by name.
        library = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__)
    except OSError:
        return None
    return getattr(library, name, None)


@cache
def parallel() -> Any:
    """`GOMP_parallel(function, argument, threads, 0)`, which calls the function on each of torch's threads, or None."""
    if entry := find("GOMP_parallel"):
        return _PARALLEL(_address(entry))
    return _adapt() if find("__kmpc_fork_call") else None


def _adapt() -> Any:
    module = binding.parse_assembly(_ADAPTER)
    engine = new_engine(module)
    for function in module.functions:
        if function.is_declaration:
            engine.add_global_mapping(function, _address(find(function.name)))
    entry: Any = _PARALLEL(engine.get_function_address("parallel"))
    entry.engine = engine  # which owns the code
    return entry


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
