"""A CUDA or ROCm card as a backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from potluck.backends.accelerator import Accelerator, Mark
from potluck.units import MIB


class Cuda(Accelerator):
    runtime_bytes = 400 * MIB  # an allowance for the CUDA context, which the driver does not report by process
    slack_bytes = 160 * MIB

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self.name = f"{self.device} ({torch.cuda.get_device_name(index)})"
        self.has_bf16 = bool(torch.version.hip) or torch.cuda.get_device_capability(index) >= (8, 0)
        self.multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
        self.warm_up()
        self._copies = torch.cuda.Stream(self.device)
        self._captures = torch.cuda.Stream(self.device)

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device(self.device):  # Triton takes the current device, whatever its arguments are on
            super().launch(kernel, grid, *arguments, **constants)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # torch.cuda.graph would also wait for the card and empty the allocator's cache, for each of many graphs.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.stream(self._captures):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def fork_rng(self, enabled: bool) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device.index], enabled)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def limit(self, size_bytes: int | None) -> None:
        share = 1.0 if size_bytes is None else size_bytes / torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), self.device)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def staging(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def upload(self, source: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
        # torch keeps a pinned buffer out of use until the copies that read it have ended.
        pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)
        if target is None:
            return pinned.to(self.device, non_blocking=True)
        return target.copy_(pinned, non_blocking=True)

    def download(self, source: torch.Tensor, staging: torch.Tensor) -> None:
        staging.copy_(source, non_blocking=True)

    def copy(self, source: torch.Tensor, target: torch.Tensor, after: Mark) -> Mark:
        self._copies.wait_event(after)
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        return self._copies.record_event()

    def mark_compute(self) -> Mark:
        return torch.cuda.current_stream(self.device).record_event()

    def compute_waits(self, mark: Mark) -> None:
        torch.cuda.current_stream(self.device).wait_event(mark)

    def host_waits(self, mark: Mark) -> None:
        mark.synchronize()

    def has_passed(self, mark: Mark) -> bool:
        return mark.query()
