"""A run's progress, from its `metrics.jsonl`, in memory that does not grow with the run."""

import json
import threading
from collections import deque
from pathlib import Path
from typing import Any

_POINTS, _RECENT = 300, 10


class _Curve:
    """A downsampled loss curve: the means of equal runs of steps, which double in length when there are too many."""

    def __init__(self) -> None:
        self._runs: list[list[float]] = []  # the last step, the sum of the losses, and their count
        self._length = 1

    def add(self, step: int, loss: float | None) -> None:
        if loss is None:
            return
        if not self._runs or self._runs[-1][2] >= self._length:
            if len(self._runs) == _POINTS:
                pairs = zip(self._runs[::2], self._runs[1::2], strict=True)
                self._runs = [[b[0], a[1] + b[1], a[2] + b[2]] for a, b in pairs]
                self._length *= 2
            self._runs.append([step, 0.0, 0])
        _, total, count = self._runs[-1]
        self._runs[-1] = [step, total + loss, count + 1]

    def points(self) -> list[tuple[float, float]]:
        return [(step, total / count) for step, total, count in self._runs]


class Curves:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._start()

    def view(self) -> dict[str, Any]:
        with self._lock:
            self._read()
            tokens, seconds = (sum(line[key] for line in self._recent) for key in ("tokens", "seconds"))
            return {
                "curves": {"trained": self._trained.points(), "held": self._held.points()},
                "done": self._recent[-1]["step"] if self._recent else 0,
                "tokens": self._tokens,
                "tokens_per_s": seconds and tokens / seconds,
                "step_s": seconds and seconds / len(self._recent),
            }

    def _start(self) -> None:
        self._trained, self._held = _Curve(), _Curve()
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT)
        self._offset, self._last, self._tokens = 0, b"", 0

    def _read(self) -> None:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:  # the run has gone back to its last save
                self._start()
                file.seek(0)
            for text in file:
                if not text.endswith(b"\n"):
                    break
                self._take(json.loads(text))
                self._offset, self._last = self._offset + len(text), text

    def _take(self, line: dict[str, Any]) -> None:
        self._held.add(0, line.get("held_out_loss_before"))
        self._held.add(line["step"], line.get("held_out_loss"))
        self._trained.add(line["step"], line.get("loss"))
        self._recent.append(line)
        self._tokens += line["tokens"]
