"""Everything that commands show: answers on standard output, progress and figures on standard error."""

import dataclasses
import json
import shlex
import subprocess
import sys
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from potluck.units import format_size

if TYPE_CHECKING:
    from potluck.api import Completion, Stream
    from potluck.inference.loader import Loaded, Loader

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ProgressBar:
    """A `Progress` that draws one task at a time and leaves nothing behind. Off a terminal it names the slow ones."""

    def __init__(self) -> None:
        self._task: tuple[str, int] | None = None
        self._bar: bars.Progress | None = None

    def __call__(self, task: str, done: int, total: int) -> None:
        if (task, total) != self._task and (done < total or not total):
            self._start(task, total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        if total and done >= total:
            self.close()

    def note(self, text: str) -> None:
        self.close()
        note(text)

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


def command(*words: str) -> str:
    """As this system's shell takes it."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def complain(kind: str, text: str) -> None:
    console.print(f"{kind}: {text}", style="red" if kind == "error" else "yellow")


def show_download(loader: "Loader", progress: ProgressBar) -> None:
    from potluck.cli.plan.downloads import before_download

    for line in before_download(loader):
        progress.note(line)


def show_placement(loaded: "Loaded") -> None:
    words = {"RAM": "in RAM", "disk": "read from disk as needed"}
    places = [f"{format_size(size)} {words.get(place, f'on {place}')}" for place, size in loaded.residency.items()]
    subject = "Weights" if len(loaded.pipeline.stages[-1].layers) else "The head"  # with a pool, all that is here
    note(f"{subject}: {', '.join(places)}." + (f" Drafts from {loaded.drafts_from}." if loaded.drafts_from else ""))


def show_result(index: int, result: "Completion | str", as_json: bool) -> None:
    """One answer of a batch, or the reason that there is none."""
    if isinstance(result, str):
        complain("error", result)
    if as_json:
        fields = {"error": result} if isinstance(result, str) else dataclasses.asdict(result)
        print(json.dumps({"index": index, **fields}), flush=True)
    elif not isinstance(result, str):
        print(f"[{index}] {harmless(result.text)}\n", flush=True)


def show_answer(stream: "Stream", index: int, as_json: bool) -> "Completion":
    last = ""
    try:
        for piece in stream:
            if not as_json:
                print(harmless(last := piece), end="", flush=True)
    finally:
        stream.close()
        if not as_json and not last.endswith("\n") and (last or stream.completion):
            print(flush=True)
    completion = stream.completion
    assert completion
    if as_json:
        show_result(index, completion, as_json)
    count, rate = len(completion.token_ids), completion.decode_tokens_per_s
    speed = f"{count} tokens at {rate:.3g} tokens/s, the first" if rate else "1 token"
    note(f"{speed} after {completion.first_token_s:.1f} s. Peak RAM: {format_size(completion.peak_ram_bytes)}.")
    return completion


def harmless(text: str) -> str:
    """A model's text must not be able to send commands to a terminal."""
    if not sys.stdout.isatty():
        return text
    return "".join("\ufffd" if (c < " " and c not in "\n\t\r") or "\x7f" <= c <= "\x9f" else c for c in text)
