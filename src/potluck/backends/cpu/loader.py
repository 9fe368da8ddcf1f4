"""The kernels' machine code: kept in the cache, and loaded with llvmlite alone. numba is imported only on a miss."""

import base64
import ctypes
import os
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llvmlite import binding

from potluck import formats
from potluck.backends.cpu.target import CPU_NAME, FEATURES, TRIPLE, UNREPORTED_FEATURES
from potluck.cache import digest, remember
from potluck.formats import Format
from potluck.units import MIB

# What numba and LLVM keep of the resident size after compiling. Only on Linux is their code given back.
_COMPILER_BYTES = (48 if sys.platform == "linux" else 136) * MIB
_ABORT = ctypes.CFUNCTYPE(None)(os.abort)


@cache
def kernels_digest() -> str:
    """A digest of all that the machine code depends on: the source, the compiler, its settings and the processor."""
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(formats.__file__)]
    sources = [path.read_text(encoding="utf-8") for path in paths]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    processor = (TRIPLE, CPU_NAME, FEATURES, UNREPORTED_FEATURES)
    return digest(repr((sources, version("numba"), version("llvmlite"), settings, processor)))


def compiler_bytes() -> int:
    """What an empty cache would have added to this process. Plans count it, so that they hold for a first run too."""
    return 0 if f"{__package__}.codegen.compiler" in sys.modules else _COMPILER_BYTES


def load_code(name: str, format: Format | None) -> tuple[Any, int]:
    """The engine that owns a kernel's code, and the address of its entry."""

    def compile_now() -> dict[str, Any]:
        from potluck.backends.cpu.codegen.compiler import compile_kernel

        code, entry, error_symbols = compile_kernel(name, format)
        return {"code": base64.b64encode(code).decode(), "entry": entry, "error_symbols": error_symbols}

    record = remember("kernels", repr((kernels_digest(), name, format)), compile_now)  # which verifies a checksum
    # numba wraps a kernel in code that reports exceptions through its own library. No kernel raises one.
    module = binding.parse_assembly("\n".join(f"declare void @{symbol}()" for symbol in record["error_symbols"]))
    engine = new_engine(module)
    for function in module.functions:
        engine.add_global_mapping(function, ctypes.cast(_ABORT, ctypes.c_void_p).value)
    engine.add_object_file(binding.ObjectFileRef.from_data(base64.b64decode(record["code"])))
    return engine, engine.get_function_address(record["entry"])


def new_engine(module: Any) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_mcjit_compiler(module, binding.Target.from_triple(TRIPLE).create_target_machine(jit=True))
