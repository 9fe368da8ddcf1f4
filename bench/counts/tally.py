"""What a stretch of work asked of the card, and which lines of potluck asked."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import potluck

_SOURCE = f"{Path(potluck.__file__).parent}/"
_PLUMBING = ("backends/accelerator.py",)


@dataclass
class Tally:
    """Each counter is by source line."""

    launches: Counter[str] = field(default_factory=Counter)  # of kernels and copies, whether in a graph or not
    waits: Counter[str] = field(default_factory=Counter)
    card_bytes: Counter[str] = field(default_factory=Counter)  # read and written in its memory
    link_bytes: Counter[str] = field(default_factory=Counter)  # across PCIe, either way
    replays: int = 0  # of graphs
    replayed_launches: int = 0

    @property
    def host_calls(self) -> int:
        """The launches that are left once graphs are captured."""
        return self.launches.total() - self.replayed_launches + self.replays


def source_line(operation: str) -> str:
    """The innermost line of potluck's that is running."""
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(_SOURCE) and not path.endswith(_PLUMBING):
            return f"{path.removeprefix(_SOURCE)}:{frame.f_lineno} {operation}"
        frame = frame.f_back
    return operation
