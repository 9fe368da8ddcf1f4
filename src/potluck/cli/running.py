"""What every command does around its work: quiet libraries, Ctrl-C, and errors as one message and an exit code."""

import errno
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from potluck.cli.display import ProgressBar, complain, console
from potluck.errors import PotluckError, UsageError, first_line

INTERRUPTED = 130
_GRACE_S = 1.2


class Interrupts:
    """Ctrl-C raises KeyboardInterrupt. If a library swallows that, or is slow to stop, the process ends anyway."""

    def __init__(self) -> None:
        self.watchdog: threading.Timer | None = None
        signal.signal(signal.SIGINT, self._handle)

    def handled(self) -> None:
        """The command has dealt with the interrupt and goes on."""
        if self.watchdog:
            self.watchdog.cancel()
        self.watchdog = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.watchdog:
            _leave(INTERRUPTED)
        self.watchdog = threading.Timer(_GRACE_S, _leave, [INTERRUPTED])
        self.watchdog.daemon = True
        self.watchdog.start()
        raise KeyboardInterrupt


@contextmanager
def running(debug: bool) -> Iterator[tuple[ProgressBar, Interrupts]]:
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module=r"potluck\.")
        warnings.showwarning = _show_warning
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    progress, interrupts = ProgressBar(), Interrupts()
    try:
        try:
            yield progress, interrupts
        finally:
            progress.close()
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            traceback.print_exc()
        if interrupts.watchdog or isinstance(error, KeyboardInterrupt):
            _leave(INTERRUPTED)
        if not isinstance(error, BrokenPipeError):
            complain("error", explain(error))
        _leave(2 if isinstance(error, UsageError) else 1)


def explain(error: Exception) -> str:
    if isinstance(error, PotluckError):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"the disk is full, so {error.filename or 'the output'} could not be written. Free some space."
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "the system has no more memory to give. Lower --ram, or close other programs."
    return f"unexpected {type(error).__name__}: {first_line(error)}. Run again with --debug to see where."


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain("warning", str(message))


def _leave(code: int) -> NoReturn:
    """End now. Unloading torch takes a second, and spill files have no names to remove."""
    try:
        console.show_cursor()
        sys.stderr.flush()
    finally:
        os._exit(code)
