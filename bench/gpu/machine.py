"""Whether this machine can make a run, and where the run keeps its files."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_NEEDED = ("gguf", "platformdirs", "numba", "transformers")
_PROBE = f"""
import importlib.util, psutil, torch
missing = [name for name in {_NEEDED} if not importlib.util.find_spec(name)]
print(torch.cuda.is_available(), torch.__version__, psutil.virtual_memory().available, *missing)
"""
_MODELS_BYTES, _CACHE_BYTES = 43e9, 5e9
_ROWS_RAM_BYTES = 45e9
_IN_RAM = Path("/dev/shm")


def check(needs_card: bool) -> int:
    """Exit with the cure if something is missing, and else return the bytes of RAM that are available."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        problem = probe.stderr.strip().rpartition("\n")[2]
        sys.exit(f"error: {sys.executable} cannot run potluck ({problem}). `make .venv/installed-dev` installs it.")
    has_card, version, ram_bytes, *missing = probe.stdout.splitlines()[-1].split()
    if missing:
        advice = "Install potluck, or bring the folder build/wheels, which `make gpu-wheels` fills."
        sys.exit(f"error: {sys.executable} lacks {', '.join(missing)}. {advice}")
    if needs_card and has_card != "True":
        sys.exit(f"error: torch {version} finds no card, so nothing was run. `make gpu ARGS=--rehearse` needs none.")
    return int(ram_bytes)


@contextlib.contextmanager
def folders(work: Path, ram_bytes: int, is_rehearsal: bool) -> Iterator[tuple[Path, Path]]:
    """Temporary ones, for the models and for all else. No row times the disk, so the models go to RAM if they can."""
    work.mkdir(parents=True, exist_ok=True)
    has_room = _IN_RAM.is_dir() and shutil.disk_usage(_IN_RAM).free > _MODELS_BYTES
    in_ram = has_room and ram_bytes > _MODELS_BYTES + _ROWS_RAM_BYTES
    disk_bytes = _CACHE_BYTES if in_ram else _CACHE_BYTES + _MODELS_BYTES
    if not is_rehearsal and shutil.disk_usage(work).free < disk_bytes:
        print(f"warning: {work} has less than {disk_bytes / 1e9:.0f} GB free, so some rows may fail. See --work.")
    with (
        tempfile.TemporaryDirectory(prefix="potluck-", dir=_IN_RAM if in_ram else work) as models,
        tempfile.TemporaryDirectory(dir=work) as scratch,
    ):
        yield Path(models), Path(scratch)


def make_cache(folder: Path, work: Path) -> Path:
    """An empty cache for potluck. Only compiled kernels are shared, and outlast the run."""
    for one in (folder, work / "kernels"):
        one.mkdir(exist_ok=True)
    (folder / "kernels").symlink_to(work / "kernels")
    return folder
