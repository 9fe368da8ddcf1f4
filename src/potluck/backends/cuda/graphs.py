"""Capturing CUDA graphs. `torch.cuda.graph` would wait for the card and empty the allocator's cache for each one."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from potluck.backends.verdicts import AWKWARD_LENGTHS, Trial

Work = Callable[[], None]
_TRIAL_STEPS = 16


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    work: Work  # which keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> None:
        self.graph.replay()


class Graphs:
    """One card's graphs. Their temporaries share memory, so work must keep nothing that it allocates.

    cuBLAS has a workspace for each stream, which torch may free when any of that stream's graphs is destroyed. Nothing
    but capture runs on this stream, so the workspace lies in the shared pool, and lasts as long as any graph does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._broken: list[torch.cuda.CUDAGraph] = []

    def capture(self, work: Work) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with _without_collection(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # torch refuses a pool whose last graph has gone.
            other = next(iter(self._alive), None)
            pool = other.pool() if other else torch.cuda.graph_pool_handle()
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may go on using the card
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # which would hide the cause
                    self._end(graph, pool)
                raise
            self._end(graph, pool)
        self._alive.add(graph)
        return Replay(graph, work)

    def trial(self) -> Trial:
        """A chain of small launches with temporaries, replayed on inputs that change."""
        rows = torch.zeros(max(AWKWARD_LENGTHS), 64, device=self._device)
        shift = torch.eye(64, device=self._device).roll(1, 0)

        def work() -> None:
            for step in range(_TRIAL_STEPS):
                rows[:, step] += 1
                rows.copy_(rows @ shift)

        def run(queue: Work, length: int) -> torch.Tensor:
            rows.fill_(length)
            queue()
            return rows[:length].clone()

        work()
        return Trial(partial(run, self.capture(work)), partial(run, work), tolerance=1e-5)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._broken.append(graph)  # torch 2.11's allocator of pinned RAM still points at it
            self._recover(pool)
            raise

    def _recover(self, pool: Any) -> None:
        """After an invalid capture torch may think that it goes on, and so free no memory and draw no random number."""
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
        with contextlib.suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream(self._device)):
            graph = torch.cuda.CUDAGraph()  # only a capture that ends well resets the generator
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)
            finally:
                graph.capture_end()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying a graph or unloading a kernel would invalidate a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
