"""What a served model is doing, measured between passes: its speed, what it waits for, and where its layers are."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from potluck.model.pipeline import Pipeline
from potluck.model.stage import LocalStage

_RECENT_S, _LOOK_EVERY_S = 5.0, 1.0
_DISK_SHARE, _POOL_SHARE, _MANY_TOKENS = 0.25, 0.5, 8  # from which each is said to set the pace


@dataclass
class Turn:
    tokens: int = 0
    decodes: bool = True  # or else it read a prompt too


class Monitor:
    """The computing thread replaces `view` whole, so others may read it."""

    def __init__(self, pipeline: Pipeline) -> None:
        layers = sum(len(stage.layers) for stage in pipeline.stages)
        self._pipeline, self._looked_at = pipeline, 0.0
        self._turns: deque[tuple[float, ...]] = deque()
        self._homes: dict[int | None, list[dict[str, Any]]] = {index: [] for index in (*range(layers), None)}
        self.view: dict[str, Any] = {"pace": None}
        self.look()

    @contextlib.contextmanager
    def timing(self) -> Iterator[Turn]:
        before = self._counters()
        yield (turn := Turn())
        if turn.decodes and turn.tokens:
            self._turns.append((*(now - then for now, then in zip(self._counters(), before, strict=True)), turn.tokens))
        if time.monotonic() - self._looked_at > _LOOK_EVERY_S:
            self.look()

    def look(self) -> None:
        for stage in self._pipeline.stages:
            for layer, homes in stage.homes().items():
                self._homes[layer] = [
                    {"kind": kind, "name": name, "bytes": size} for (kind, name), size in homes.items()
                ]
        *layers, head = self._homes.values()
        self.view, self._looked_at = {"layers": layers, "head": head, "pace": self._pace()}, time.monotonic()

    def _counters(self) -> tuple[float, ...]:
        pipeline = self._pipeline
        pool_s = sum(spent for stage, spent in pipeline.stage_seconds.items() if not isinstance(stage, LocalStage))
        return time.perf_counter(), pipeline.waited_s, pool_s, pipeline.bytes_read

    def _pace(self) -> dict[str, Any] | None:
        turns, total_s = self._turns, sum(turn[0] for turn in self._turns)
        while len(turns) > 1 and total_s - turns[0][0] > _RECENT_S:
            total_s -= turns.popleft()[0]
        if not turns:
            return None
        seconds, disk_s, pool_s, read_bytes, tokens = map(sum, zip(*turns, strict=True))
        return {
            "tokens_per_s": tokens / seconds, "tokens_per_pass": tokens / len(turns), "read_rate": read_bytes / seconds,
            "disk_share": disk_s / seconds, "pool_share": pool_s / seconds,
            "limited_by": self._limit(disk_s / seconds, pool_s / seconds, tokens / len(turns)),
        }  # fmt: skip

    def _limit(self, disk_share: float, pool_share: float, tokens: float) -> str:
        """Waiting is measured. Otherwise it follows from where the slowest stage's weights are."""
        if pool_share > _POOL_SHARE or disk_share > _DISK_SHARE:
            return "pool" if pool_share > _POOL_SHARE else "disk"
        spent = self._pipeline.stage_seconds
        stage = max((one for one in spent if isinstance(one, LocalStage)), key=spent.__getitem__)
        kinds = {home["kind"] for layer in stage.layers for home in self._homes[layer]}
        if stage.accelerator and kinds - {"vram"} and not stage.accelerator.shares_ram:
            return "pcie"
        return "compute" if tokens >= _MANY_TOKENS else "vram" if stage.accelerator else "ram"
