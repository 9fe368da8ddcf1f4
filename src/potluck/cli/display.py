"""Progress, notes and errors, which go to standard error."""

import shlex
import subprocess
import sys
from typing import TextIO

from rich import progress as bars
from rich.console import Console

from potluck.progress import Reporter
from potluck.units import format_size

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ProgressBar(Reporter):
    """Draws one task at a time and leaves nothing behind. Off a terminal it names the slow ones."""

    def __init__(self) -> None:
        self._task: tuple[str, int] | None = None
        self._bar: bars.Progress | None = None

    def progress(self, task: str, done: int, total: int) -> None:
        if (task, total) != self._task and (done < total or not total):
            self._start(task, total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        if total and done >= total:
            self.close()

    def note(self, text: str) -> None:
        self.close()
        note(text)

    def warn(self, text: str) -> None:
        complain("warning", text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._task = self._bar = None

    def _start(self, task: str, total: int) -> None:
        self.close()
        self._task = task, total
        downloading = task.startswith("Downloading")
        if console.is_terminal:
            columns: list[bars.ProgressColumn] = [
                bars.SpinnerColumn("line" if console.options.ascii_only else "dots"),
                bars.TextColumn("{task.description}", markup=False),
            ]
            columns += [bars.BarColumn(), bars.TaskProgressColumn()] if total else []
            columns += [bars.DownloadColumn(), bars.TimeRemainingColumn()] if downloading else []
            self._bar = bars.Progress(
                *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
            )
            self._bar.add_task(task, total=total or None)
            self._bar.start()
        elif total > 1 and task.startswith(("Downloading", "Making")):
            note(f"{task} ({format_size(total)})")
        elif task.startswith("Waiting"):
            note(f"{task}.")


def note(text: str) -> None:
    console.print(text, style="dim")


def show_reasoning(text: str) -> None:
    """It goes with the notes, so that standard output has the answer alone."""
    console.print(harmless(text, sys.stderr), style="dim italic", end="")


def command(*words: str) -> str:
    """As this system's shell takes it."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def complain(kind: str, text: str) -> None:
    console.print(f"{kind}: {text}", style="red" if kind == "error" else "yellow")


def harmless(text: str, file: TextIO | None = None) -> str:
    """A model's text must not be able to send commands to a terminal."""
    if not (file or sys.stdout).isatty():
        return text
    return "".join("\ufffd" if (c < " " and c not in "\n\t\r") or "\x7f" <= c <= "\x9f" else c for c in text)
