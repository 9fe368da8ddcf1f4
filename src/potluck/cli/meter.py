"""A run's loss, speed, memory and time left: a bar on a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Mapping
from typing import Any

import psutil
from rich import progress as bars

from potluck.cli.display import console, note
from potluck.cli.running import Terminal
from potluck.training.callbacks import Callbacks
from potluck.training.metrics import held_out_losses
from potluck.units import format_size

_LINE_EVERY_S = 10


class Meter(Callbacks):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal
        self._bar: bars.Progress | None = None
        self._first: tuple[float, float] | None = None  # the time, and the steps done by then
        self.steps = 0
        self._figures = ""
        self._shown_at = float("-inf")

    def progress(self, task: str, done: int, total: int) -> None:
        self.close()
        self._terminal.progress(task, done, total)

    def note(self, text: str) -> None:
        self._terminal.note(text)

    def warn(self, text: str) -> None:
        self._terminal.warn(text)

    def advance(self, done: float, steps: int) -> None:
        self.steps = steps
        if not self._first or done == self._first[1]:
            self._first = time.monotonic(), done
        if not console.is_terminal:
            return
        if not self._bar:
            self._terminal.close()
            columns = bars.BarColumn(bar_width=12), bars.TextColumn("{task.description}", markup=False)
            self._bar = bars.Progress(
                *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2
            )
            self._bar.add_task("", total=steps)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, description=self._describe(done))

    def step(self, line: Mapping[str, Any]) -> None:
        decimals = 1 if line["tokens_per_s"] < 100 else 0
        self._figures = f"loss {line['loss']:.3f}, {line['tokens_per_s']:,.{decimals}f} tokens/s, "
        for step, loss in held_out_losses(line):
            note(f"Held-out loss after {step:,} steps: {loss:.4f}")
        if not self._bar and (time.monotonic() - self._shown_at >= _LINE_EVERY_S or line["step"] == self.steps):
            self._shown_at = time.monotonic()
            note(self._describe(line["step"]))

    def interrupted(self) -> None:
        self._terminal.interrupt_handled()
        self.close()
        note("Saving. Ctrl-C again leaves at once, and keeps the step that was saved before.")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def _describe(self, done: float) -> str:
        assert self._first
        text = f"step {int(done):,}/{self.steps:,}: {self._figures}{format_size(psutil.Process().memory_info().rss)}"
        if done <= self._first[1]:
            return text
        left_s = round((time.monotonic() - self._first[0]) / (done - self._first[1]) * (self.steps - done))
        return f"{text}, {left_s // 3600}:{left_s // 60 % 60:02}:{left_s % 60:02} left"
