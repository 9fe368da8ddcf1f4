"""What a served model is doing, measured between passes: its speed, what it waits for, and where its layers are."""

import time
from collections import deque
from typing import Any, Protocol, runtime_checkable

from potluck.model.pipeline import Pipeline
from potluck.model.stage import LocalStage

_RECENT_S, _REFRESH_EVERY_S = 5.0, 1.0
_DISK_SHARE, _POOL_SHARE, _MANY_TOKENS = 0.25, 0.5, 8  # from which each is called the bottleneck


@runtime_checkable
class _Pool(Protocol):
    def overview(self) -> dict[str, Any]: ...


class Monitor:
    """The scheduler's thread replaces its measurements whole, so other threads may read `view`."""

    def __init__(self, pipeline: Pipeline) -> None:
        layers = sum(len(stage.layers) for stage in pipeline.stages)
        self._pipeline, self._refreshed_at = pipeline, 0.0
        self._passes: deque[tuple[float, ...]] = deque()
        self._homes: dict[int | None, list[dict[str, Any]]] = {index: [] for index in (*range(layers), None)}
        self.refresh()

    @property
    def view(self) -> dict[str, Any]:
        """A pool is asked each time, as its members may die while no pass runs."""
        pools = (stage.overview() for stage in self._pipeline.stages if isinstance(stage, _Pool))
        return self._measured | next(pools, {})

    def record(self, before: tuple[float, ...], tokens: int) -> None:
        """Note a pass that decoded `tokens`. `before` is what `counters` gave at its start."""
        if tokens:
            self._passes.append((*(now - then for now, then in zip(self.counters(), before, strict=True)), tokens))
        if time.monotonic() - self._refreshed_at > _REFRESH_EVERY_S:
            self.refresh()

    def refresh(self) -> None:
        for stage in self._pipeline.stages:
            for layer, homes in stage.homes().items():
                self._homes[layer] = [
                    {"kind": kind, "name": name, "bytes": size} for (kind, name), size in homes.items()
                ]
        *layers, head = self._homes.values()
        self._measured: dict[str, Any] = {"layers": layers, "head": head, "pace": self._pace()}
        self._refreshed_at = time.monotonic()

    def counters(self) -> tuple[float, ...]:
        pipeline = self._pipeline
        pool_s = sum(spent for stage, spent in pipeline.stage_seconds.items() if not isinstance(stage, LocalStage))
        return time.perf_counter(), pipeline.reader.waited_s, pool_s, pipeline.reader.bytes_read

    def _pace(self) -> dict[str, Any] | None:
        passes, total_s = self._passes, sum(one[0] for one in self._passes)
        while len(passes) > 1 and total_s - passes[0][0] > _RECENT_S:
            total_s -= passes.popleft()[0]
        if not passes:
            return None
        seconds, disk_s, pool_s, read_bytes, tokens = map(sum, zip(*passes, strict=True))
        return {
            "tokens_per_s": tokens / seconds,
            "tokens_per_pass": tokens / len(passes),
            "read_rate": read_bytes / seconds,
            "disk_share": disk_s / seconds,
            "pool_share": pool_s / seconds,
            "limited_by": self._limit(disk_s / seconds, pool_s / seconds, tokens / len(passes)),
        }

    def _limit(self, disk_share: float, pool_share: float, tokens: float) -> str:
        """The bottleneck. Waiting is measured. Otherwise it follows from where the slowest stage's weights are."""
        if pool_share > _POOL_SHARE:
            return "pool"
        if disk_share > _DISK_SHARE:
            return "disk"
        spent = self._pipeline.stage_seconds
        stage = max((one for one in spent if isinstance(one, LocalStage)), key=spent.__getitem__)
        kinds = {home["kind"] for layer in stage.layers for home in self._homes[layer]}
        if stage.accelerator and kinds - {"vram"} and not stage.accelerator.shares_ram:
            return "pcie"
        if tokens >= _MANY_TOKENS:
            return "compute"
        return "vram" if stage.accelerator else "ram"
