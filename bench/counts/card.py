"""A stand-in for a card, on torch's meta device. It computes nothing, and counts what it is asked to do."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from bench.counts import kernel_rules
from bench.counts.experts import Experts
from bench.counts.tally import Tally, source_line
from bench.counts.values import copy_values, touched_bytes
from potluck.backends.accelerator import Accelerator, Mark
from potluck.backends.cuda.backend import Cuda
from potluck.memory.buffers import allocate
from potluck.units import GIB, MIB

_MOST_PINNED_BYTES = 16 * MIB  # a larger upload waits, as on CUDA
Effect = Callable[[], int]  # what a launch does when the card reaches it. It returns the bytes that it moved there


class StandIn(Accelerator):
    runtime_bytes, slack_bytes = Cuda.runtime_bytes, Cuda.slack_bytes
    multiprocessors = 128

    def __init__(self, size_bytes: int = 24 * GIB, experts: Experts | None = None, triton: bool = True) -> None:
        super().__init__(torch.device("meta"))
        self.name, self._size_bytes = "stand-in", size_bytes
        self.tally, self.experts = Tally(), experts
        self.is_inside = False  # whether torch's operations are now the stand-in's own, and so not counted
        self._graph: list[tuple[str, Effect]] | None = None
        self._marks = itertools.count(1)
        self._passed = 0  # the last mark that the host knows the card to have passed
        if triton:
            from potluck.backends.cuda.kernels import Kernels

            self.kernels = Kernels(self)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self.is_inside = self.is_inside, True
        try:
            with torch.inference_mode():
                yield
        finally:
            self.is_inside = before

    def queue(self, operation: str, effect: Effect) -> None:
        if self._graph is None:
            self._run(source_line(operation), effect)
        else:
            self._graph.append((source_line(operation), effect))

    def wait(self, operation: str, until: int | None = None) -> None:
        if self._graph is not None:
            raise RuntimeError(f"{operation} waits for the card, which is not permitted when a stream is capturing")
        self.tally.waits[source_line(operation)] += 1
        self._passed = until or next(self._marks)

    def transfer(self, source: torch.Tensor, target: torch.Tensor, blocking: bool) -> None:
        """A copy across PCIe."""
        operation = "upload" if target.is_meta else "download"
        line = source_line(operation)

        def effect() -> int:
            self.tally.link_bytes[line] += touched_bytes(source)
            self.move(source, target)
            return 0

        self.queue(operation, effect)
        if blocking:
            self.wait(f"blocking {operation}")

    def move(self, source: torch.Tensor, target: torch.Tensor) -> None:
        copy_values(source, target)
        if self.experts:
            self.experts.note_copy(source, target)

    def trusts(self, path: str, make_trial: object) -> bool:
        return True

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        name = kernel.fn.__name__
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        if any(isinstance(one, torch.Tensor) and not one.is_meta for one in named.values()):
            raise ValueError(f"a pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")
        self.queue(name, lambda: kernel_rules.run(name, named, self.experts))

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = self._graph = []
        try:
            work()
        finally:
            self._graph = None

        def replay() -> None:
            self.tally.replays += 1
            self.tally.replayed_launches += len(graph)
            for line, effect in graph:
                self._run(line, effect)

        return replay

    def free_bytes(self) -> int:
        return self._size_bytes

    def synchronize(self) -> None:
        self.wait("synchronize")

    def staging(self, size_bytes: int) -> torch.Tensor:
        memory = allocate(max(1, size_bytes))[:size_bytes]
        memory.untyped_storage().pinned = True
        return memory

    def upload(self, source: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
        if self._graph is not None:
            raise RuntimeError("a graph cannot hold an upload, whose pinned buffer is used again by others")
        target = torch.empty(source.shape, dtype=source.dtype, device=self.device) if target is None else target
        self.transfer(source, target, blocking=source.nbytes > _MOST_PINNED_BYTES)
        return target

    def download(self, source: torch.Tensor, staging: torch.Tensor) -> None:
        staging.copy_(source, non_blocking=True)

    def copy(self, source: torch.Tensor, target: torch.Tensor, after: Mark) -> Mark:
        target.copy_(source, non_blocking=True)
        return next(self._marks)

    def mark_compute(self) -> Mark:
        return next(self._marks)

    def host_waits(self, mark: Mark) -> None:
        if mark > self._passed:
            self.wait("host_waits", mark)

    def has_passed(self, mark: Mark) -> bool:
        """The card is taken to be as far behind as it can be."""
        return mark <= self._passed

    def _run(self, line: str, effect: Effect) -> None:
        self.tally.launches[line] += 1
        with self.inside():
            self.tally.card_bytes[line] += effect()


def is_pinned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")
