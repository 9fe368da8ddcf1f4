"""How a run reports on itself without knowing about terminals."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any


class Callbacks:
    """This one passes on warnings and steps, and shows nothing else."""

    def __init__(self, on_step: Callable[[Mapping[str, Any]], None] | None = None) -> None:
        self._on_step = on_step
        self.company: Callable[[], Mapping[str, Any]] = (
            dict  # a pool's members or the volunteers, asked from any thread
        )

    def progress(self, task: str, done: int, total: int) -> None:
        """Slow work before and after the steps."""

    def note(self, text: str) -> None:
        """What the user should know."""

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)

    def advance(self, done: float, steps: int) -> None:
        """So many steps are done, with a fraction for the present one."""

    def step(self, line: Mapping[str, Any]) -> None:
        """A step's line of metrics."""
        if self._on_step:
            self._on_step(line)

    def interrupted(self) -> None:
        """Ctrl-C has come, and the run needs a moment to save."""
