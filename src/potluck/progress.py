"""How slow work reports on itself without knowing about terminals."""

from collections.abc import Callable

# (what is being done, bytes or tokens done, their total)
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """Report nothing."""
