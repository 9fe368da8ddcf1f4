"""Running a check in a process of its own, as a bad kernel or driver can crash it, hang it or spoil its device."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from potluck.cache import cache_folder
from potluck.errors import PotluckError, first_line

T = TypeVar("T")
_PATIENCE_S = 900  # between two results, which covers compiling on a slow machine


@contextlib.contextmanager
def empty_cache() -> Iterator[Path]:
    """Within this every fast path is tried afresh. Only compiled kernels are shared with the real cache."""
    real, setting = cache_folder(), os.environ.get("POTLUCK_CACHE", "")
    (real / "spill").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=real / "spill", ignore_cleanup_errors=True) as name:
        os.environ["POTLUCK_CACHE"] = name
        _copy_kernels(real, Path(name))
        try:
            yield Path(name)
        finally:
            os.environ["POTLUCK_CACHE"] = setting
            _copy_kernels(Path(name), real)


def isolated(job: Callable[[], Iterator[T]], patience_s: float = _PATIENCE_S) -> Iterator[T]:
    """The job's results, as they come. If it does not reach its end, a PotluckError says why."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(pickle.dumps(job), sender), daemon=True)
    process.start()
    sender.close()
    try:
        while results.poll(patience_s):
            result = results.recv()
            if result is None:
                return
            if isinstance(result, PotluckError):
                raise result
            yield result
        raise PotluckError(f"it gave no result in {patience_s:g} s")
    except (EOFError, BrokenPipeError):
        process.join()
        code = process.exitcode or 0
        raise PotluckError(f"it crashed: {signal.strsignal(-code) if code < 0 else f'exit code {code:#x}'}") from None
    finally:
        process.kill()
        process.join()
        results.close()


def _serve(job: bytes, results: Connection) -> None:
    """Unpickling the job imports its libraries, which may fail or be interrupted too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.simplefilter("ignore")
    try:
        for result in pickle.loads(job)():
            results.send(result)
        results.send(None)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {first_line(error)} ({Path(frame.filename).name}, line {frame.lineno})"
        results.send(PotluckError(str(error) if isinstance(error, PotluckError) else cause))


def _copy_kernels(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.copytree(source / "kernels", target / "kernels", dirs_exist_ok=True)
