"""`potluck doctor`: what a bug report needs. It works in a broken install, so each check imports what it uses."""

import contextlib
import importlib
import locale
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

from potluck.errors import PotluckError, UsageError, first_line
from potluck.units import format_roughly, format_size

_LIBRARIES = "torch transformers tokenizers huggingface-hub numba llvmlite numpy psutil pydantic starlette typer"
_NET_LIBRARIES = "hivemind cryptography protobuf"
_TRITONS = ("triton", "triton-windows", "triton-rocm")
_FEATURES = ("avx2", "avx512bw", "f16c", "fma", "neon", "dotprod")
_PREFIXES = ("POTLUCK_", "HF_", "TRANSFORMERS_", "CUDA_", "PYTORCH_", "NUMBA_", "OMP_", "MKL_", "TRITON_")
# Only these are shown with their values, as any other may hold a token or a password.
_HARMLESS = (
    *("POTLUCK_CACHE", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "CUDA_VISIBLE_DEVICES"),
    *("NUMBA_CPU_NAME", "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "MKL_NUM_THREADS"),
)


def doctor() -> None:
    # Those that load native libraries come last, so that a crash in one leaves the others on the screen.
    checks: dict[str, Callable[[], str]] = {
        "potluck": lambda: f"{_version('potluck')}, in {Path(__file__).parents[1]}",
        "Python": lambda: f"{platform.python_implementation()} {platform.python_version()}, {sys.executable}",
        "System": _system,
        "Libraries": lambda: _versions(_LIBRARIES),
        "Settings": _settings,
        "Processor": _processor,
        "Memory": _memory,
        "Cache": _cache,
        "Downloads": _downloads,
        "Direct reads": _direct_reads,
        "Kernels": _kernels,
        "Accelerators": _accelerators,
        "Imports": _imports,
        "Pools": _pools,
    }
    warnings.simplefilter("ignore")
    for label, check in checks.items():
        print(f"{label:<14}", end="", flush=True)
        try:
            text = check()
        except PotluckError as error:
            text = f"FAILED: {error}"
        except Exception as error:
            text = f"FAILED: {type(error).__name__}: {first_line(error)}"
        print(without_home(text), flush=True)


def without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip(os.sep)  # which names the user
    return text.replace(f"{home}{os.sep}", f"~{os.sep}") if home else text


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "MISSING"


def _versions(names: str) -> str:
    return ", ".join(f"{name} {_version(name)}" for name in names.split())


def _listed(items: Iterable[str]) -> str:
    return ", ".join(items) or "none"


def _system() -> str:
    return f"{platform.platform()}; files in {locale.getpreferredencoding(False)}, output in {sys.stdout.encoding}"


def _settings() -> str:
    names = sorted(name for name in os.environ if name.startswith(_PREFIXES) or name.upper().endswith("_PROXY"))
    return _listed(f"{name}={os.environ[name]}" if name in _HARMLESS else f"{name} is set" for name in names)


def _processor() -> str:
    import psutil

    name = platform.processor() or platform.machine()
    if sys.platform == "linux":
        with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="utf-8") as lines:
            name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{name}; cores: {psutil.cpu_count(logical=False)}, hardware threads: {psutil.cpu_count()}"


def _memory() -> str:
    import psutil

    from potluck.memory import process

    total = psutil.virtual_memory().total
    limit = min([total, *(limit for limit, _ in process.cgroup_limits())])
    container = f"a container limit of {format_size(limit)}" if limit < total else "no container limit"
    return f"{format_size(total)}, with {container}; {format_size(process.available_bytes())} available"


def _cache() -> str:
    from potluck.cache import cache_folder

    return _on_disk(cache_folder())


def _downloads() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return _on_disk(Path(HF_HUB_CACHE))


def _on_disk(folder: Path) -> str:
    import psutil

    there = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    mounts = [mount for mount in psutil.disk_partitions(all=True) if there.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    kind = mounts[-1].fstype if mounts else "an unknown file system"
    return f"{folder}, on {kind} with {format_roughly(shutil.disk_usage(there).free)} free"


def _direct_reads() -> str:
    from potluck.memory.buffers import ALIGNMENT, allocate
    from potluck.memory.spill import explained, open_spill

    # Some file systems accept the flag and refuse only the transfer.
    with contextlib.closing(open_spill()) as file, explained():
        page = allocate(ALIGNMENT)
        file.write(0, page)
        file.read(0, page, ALIGNMENT)
        return "work in the cache" if file.direct else "do not work in the cache, so reads use the page cache"


def _kernels() -> str:
    import torch
    from llvmlite import binding

    from potluck.backends.cpu.target import has_feature

    features = _listed(name for name in _FEATURES if has_feature(name))
    return (
        f"for {os.environ.get('NUMBA_CPU_NAME') or binding.get_host_cpu_name()}, with features: {features}; "
        f"torch uses {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    )


def _accelerators() -> str:
    from potluck.backends.discovery import find_accelerators, nvidia_driver, torch_build

    with warnings.catch_warnings(record=True) as problems:
        warnings.simplefilter("always", UserWarning)
        cards = _listed(f"{card.name} with {format_size(card.free_bytes())} free" for card in find_accelerators("auto"))
    build = f"{torch_build()}; NVIDIA's driver is {driver}" if (driver := nvidia_driver()) else torch_build()
    triton = ", ".join(f"{name} {_version(name)}" for name in _TRITONS if _version(name) != "MISSING") or "no Triton"
    return " ".join([f"{cards}; {triton}; torch is built {build}", *(f"WARNING: {one.message}" for one in problems)])


def _imports() -> str:
    for name in ("cli.main", "api", "server.routes", "server.server"):
        importlib.import_module(f"potluck.{name}")
    return "work"


def _pools() -> str:
    from potluck.net.membership.preflight import require_network

    try:
        require_network()
    except UsageError as error:
        return f"not available: {error}"
    importlib.import_module("potluck.net.transport.node")
    return f"[net] is installed: {_versions(_NET_LIBRARIES)}"
