"""Running a part under a time limit. Whatever becomes of it, what it had measured is kept."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GRACE_S = 4  # after Ctrl-C, for pytest's summary or a traceback
_GLANCE_S = 0.1
_cancelled = threading.Event()


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""


def run(command: Sequence[object], variables: Mapping[str, str], limit_s: float, figures_file: Path) -> Outcome:
    """The command may add lines of JSON to `figures_file`."""
    if _cancelled.is_set():
        return Outcome("cancelled")
    if limit_s <= 0:
        return Outcome("no time was left")
    start, log_file = time.monotonic(), figures_file.with_suffix(".log")
    figures_file.write_text("")
    with log_file.open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(list(map(str, command)), env=os.environ | variables, process_group=0, **streams)
        try:
            problem = _wait(process, limit_s)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would hold the card
            process.wait()
    lines = figures_file.read_text().splitlines()
    figures = {name: value for line in lines for name, value in json.loads(line).items()}
    return Outcome(problem, time.monotonic() - start, figures, log_file.read_text(errors="replace"))


def cancel() -> None:
    """Stop the parts that are running, and start no more."""
    _cancelled.set()


def _wait(process: subprocess.Popen, limit_s: float) -> str | None:
    deadline = time.monotonic() + limit_s
    while process.poll() is None:
        time.sleep(_GLANCE_S)
        if _cancelled.is_set() or time.monotonic() > deadline:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            return "cancelled" if _cancelled.is_set() else f"stopped after {limit_s:.0f} s"
    return f"exit status {process.returncode}" if process.returncode else None
