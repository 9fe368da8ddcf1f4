"""How slow work reports on itself without knowing about terminals."""

import warnings
from collections.abc import Callable

# (what is being done, bytes or tokens done, their total)
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""


class Reporter:
    """Where progress, notes and warnings go. This one raises Python warnings, and shows nothing else."""

    def progress(self, task: str, done: int, total: int) -> None:
        """A `Progress`."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)
