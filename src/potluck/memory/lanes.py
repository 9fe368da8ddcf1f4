"""The way from RAM to an accelerator: two pinned buffers, so that one is filled while the other is copied."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from potluck.backends.accelerator import Accelerator, Mark

LANES = 2  # double buffering: one tile is copied while the one before it is computed


@dataclass
class _Lane:
    staging: torch.Tensor  # in RAM
    slot: torch.Tensor | None = None  # on the device
    copied: Mark = None  # after this the staging buffer may be filled again
    computed: Mark = None  # after this the slot may be filled again


class Lanes:
    """They need no thread: Python runs ahead of the device's two streams."""

    def __init__(self, accelerator: Accelerator, size_bytes: int) -> None:
        self._accelerator, self.size_bytes = accelerator, size_bytes
        self._lanes: deque[_Lane] = deque()

    @property
    def held_bytes(self) -> int:
        return sum(self.size_bytes for lane in self._lanes if lane.slot is not None)

    @property
    def is_free(self) -> bool:
        """Whether the next copy can be queued with no wait."""
        return len(self._lanes) < LANES or self._has_ended(self._lanes[0])

    @contextmanager
    def borrowed(self, data: torch.Tensor) -> Iterator[torch.Tensor]:
        """A copy of some bytes on the device, for the work that is queued inside."""
        accelerator, lane, size = self._accelerator, self._next(), len(data)
        if lane.slot is None:
            lane.slot = accelerator.allocate(self.size_bytes)
            lane.computed = accelerator.mark_compute()  # the allocator may hand out memory that queued work still uses
        lane.staging[:size] = data
        self._send(lane, lane.slot[:size], lane.computed)
        yield lane.slot[:size]
        lane.computed = accelerator.mark_compute()

    def send(self, pieces: Iterable[tuple[int, torch.Tensor]], target: torch.Tensor) -> None:
        """Fill `target` from pieces, each with its offset, after all the work that is queued."""
        lane = self._next()
        for offset, data in pieces:
            lane.staging[offset : offset + len(data)] = data
        self._send(lane, target, self._accelerator.mark_compute())

    def clear(self) -> None:
        self._accelerator.synchronize()
        self._lanes.clear()

    @torch.inference_mode(False)  # or its buffers could not be filled outside a pass
    def _next(self) -> _Lane:
        if len(self._lanes) < LANES:
            self._lanes.append(_Lane(self._accelerator.staging(self.size_bytes)))
        else:
            self._lanes.rotate(-1)
        lane = self._lanes[-1]
        if not self._has_ended(lane):
            self._accelerator.host_waits(lane.copied)
        return lane

    def _has_ended(self, lane: _Lane) -> bool:
        return lane.copied is None or self._accelerator.has_passed(lane.copied)

    def _send(self, lane: _Lane, target: torch.Tensor, after: Mark) -> None:
        lane.copied = self._accelerator.copy(lane.staging[: len(target)], target, after)
        self._accelerator.compute_waits(lane.copied)
