"""Running a part under a time limit. Whatever becomes of it, what it had measured is kept."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GRACE_S = 4  # after Ctrl-C, for pytest's summary or a traceback
_LEAST_S = 5


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""


def run(command: Sequence[object], variables: Mapping[str, str], limit_s: float, figures_file: Path) -> Outcome:
    """The command may add lines of JSON to `figures_file`."""
    if limit_s < _LEAST_S:
        return Outcome("no time was left")
    start, log_file = time.monotonic(), figures_file.with_suffix(".log")
    figures_file.write_text("")
    with log_file.open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(list(map(str, command)), env=os.environ | variables, process_group=0, **streams)
        try:
            problem = f"exit status {process.returncode}" if process.wait(limit_s) else None
        except subprocess.TimeoutExpired:
            problem = f"stopped after {limit_s:.0f} s"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would hold the card
            process.wait()
    lines = figures_file.read_text().splitlines()
    figures = {name: value for line in lines for name, value in json.loads(line).items()}
    return Outcome(problem, time.monotonic() - start, figures, log_file.read_text(errors="replace"))
