"""What potluck's Triton kernels need, and the cure for each lack. This module may be imported without Triton."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from potluck.backends.accelerator import Accelerator
from potluck.errors import first_line

_OLDEST_CARD = (7, 5)
_OLDEST_TRITON = (3, 6)


def kernel_obstacle(card: Accelerator, capability: tuple[int, int] | None) -> str | None:
    """Why the card cannot run the kernels, and what to do. Only NVIDIA's cards have a compute `capability`."""
    if capability and capability < _OLDEST_CARD:
        return (
            f"its compute capability is {capability[0]}.{capability[1]}, and they need 7.5 (GTX 16, RTX 20) or more. "
            "Try --device cpu, which may be faster."
        )
    package = "triton-windows" if sys.platform == "win32" else "triton" if capability else "triton-rocm"
    install = f"Install {package}" if capability else f"Install {package} from the index that torch came from"
    if not importlib.util.find_spec("triton"):
        return f"Triton is not installed. {install}."
    if sys.platform != "win32" and (lack := _lack_of_tools()):  # triton-windows brings its own compiler
        return lack
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            return f"Triton {triton.__version__} is too old. {install}, at version 3.6 or later."
        importlib.import_module("potluck.backends.cuda.kernels")
        from potluck.backends.cuda.probe import probe

        failure = None if probe(card).item() == 1 else "it gave a wrong result"
    except Exception as error:  # a compiler or a driver may raise anything
        if card.is_full(error):
            raise
        failure = f"{type(error).__name__}: {first_line(error)}"
    cure = f"Update the driver, or reinstall {package}. If that fails, Triton may not support this card."
    return failure and f"Triton cannot run a kernel on it ({failure}). {cure}"


def _lack_of_tools() -> str | None:
    """Triton builds its launcher as an extension of Python."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and finds no {' or '.join(compilers)}. Install gcc, or name another in CC."
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"Triton needs Python's headers. Install python{version}-dev, or python{version}-devel."
    return None
