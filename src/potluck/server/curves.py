"""A run's progress, from its `metrics.jsonl`, in memory that does not grow with the run."""

import json
import threading
from collections import deque
from pathlib import Path
from typing import Any

_POINTS, _RECENT = 300, 10


class _Curve:
    """Means of equal runs of steps, which double in length when there are too many."""

    def __init__(self) -> None:
        self._runs: list[list[float]] = []  # the last step, the sum of the losses, and their count
        self._length = 1

    def add(self, step: int, loss: float) -> None:
        if not self._runs or self._runs[-1][2] >= self._length:
            if len(runs := self._runs) == _POINTS:
                self._runs = [[b[0], a[1] + b[1], a[2] + b[2]] for a, b in zip(runs[::2], runs[1::2], strict=True)]
                self._length *= 2
            self._runs.append([step, 0.0, 0])
        self._runs[-1] = [step, self._runs[-1][1] + loss, self._runs[-1][2] + 1]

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
                "done": self._recent[-1]["step"] if self._recent else 0, "tokens": self._tokens,
                "tokens_per_s": seconds and tokens / seconds, "step_s": seconds and seconds / len(self._recent),
            }  # fmt: skip

    def _start(self) -> None:
        self._trained, self._held, self._recent = _Curve(), _Curve(), deque[dict[str, Any]](maxlen=_RECENT)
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
        step = line["step"]
        for curve, at, key in (
            (self._held, 0, "held_out_loss_before"),
            (self._held, step, "held_out_loss"),
            (self._trained, step, "loss"),
        ):
            if line.get(key) is not None:
                curve.add(at, line[key])
        self._recent.append(line)
        self._tokens += line["tokens"]
