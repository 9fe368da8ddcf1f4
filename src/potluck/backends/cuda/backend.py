"""A CUDA or ROCm card as a backend."""

import contextlib
import ctypes
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from potluck.backends.accelerator import Accelerator, Mark
from potluck.backends.cuda.graphs import Graphs
from potluck.backends.cuda.requirements import kernel_obstacle
from potluck.backends.train_ops import Taped
from potluck.backends.verdicts import Verdict
from potluck.errors import first_line
from potluck.units import MIB

_CAPTURE = "replay of graphs"
_MOST_PINNED_BYTES = 16 * MIB  # of an upload, as torch never gives pinned RAM back


class Cuda(Accelerator):
    runtime_bytes = 400 * MIB  # an allowance for the CUDA context, which the driver does not report by process
    slack_bytes = 160 * MIB
    is_amd = bool(torch.version.hip)

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self.name = f"{self.device} ({torch.cuda.get_device_name(index)})"
        capability = None if torch.version.hip else torch.cuda.get_device_capability(index)
        self.has_bf16 = capability is None or capability >= (8, 0)
        self.multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
        self.driver = _driver_version()
        self.warm_up()
        self._copies = torch.cuda.Stream(self.device)
        self._graphs = Graphs(self.device)
        self.obstacle = kernel_obstacle(self, capability)
        if self.obstacle:
            _go_without_triton(self.name, self.obstacle)
        else:
            from potluck.backends.cuda.kernels import Kernels

            self.kernels = Kernels(self)

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device(self.device):  # Triton takes the current device, whatever its arguments are on
            super().launch(kernel, grid, *arguments, **constants)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        try:
            return self._graphs.capture(work) if self.trusts(_CAPTURE, self._graphs.trial) else work
        except RuntimeError as error:
            if not self.is_full(error):  # as it may seem during a capture, when the allocator's cache cannot be freed
                self.record(_CAPTURE, Verdict("raised", first_line(error)))
            return work

    def attend_causal(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, taped: Taped
    ) -> torch.Tensor:
        # cuDNN's attention, which torch prefers on some cards, is compiled again for each length of sequence.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            # Only flash attention is sure to take grouped heads, and it needs 16 bits and a card from sm_80 on.
            # Without it, `enable_gqa` could pass over the memory-efficient kernel and hold every score.
            grouped = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
            if not torch.backends.cuda.can_use_flash_attention(grouped):
                return super().attend_causal(query, key, value, scale, taped)
            attention = functional.scaled_dot_product_attention
            return attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)

    def fork_rng(self, enabled: bool) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device.index], enabled)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def limit(self, size_bytes: int | None) -> None:
        share = 1.0 if size_bytes is None else max(0, size_bytes) / torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), self.device)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def staging(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def upload(self, source: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a graph would repeat this upload with stale values")
        if source.nbytes > _MOST_PINNED_BYTES:
            return super().upload(source, target)  # which waits
        # torch keeps a pinned buffer out of use until the copies that read it have ended.
        dtype = source.dtype if target is None else target.dtype
        pinned = torch.empty(source.shape, dtype=dtype, pin_memory=True).copy_(source)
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


def _driver_version() -> str:
    """The latest CUDA that NVIDIA's driver supports. ROCm's runtime comes with torch."""
    with contextlib.suppress(OSError):
        version = ctypes.c_int()
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(version))
        return str(version.value)
    return ""


@functools.cache
def _go_without_triton(name: str, obstacle: str) -> None:
    """Say so once. Recent versions of torch have Triton kernels of their own, which would fail too."""
    warnings.warn(f"{name} runs without potluck's kernels, and so far more slowly: {obstacle}", stacklevel=2)
    if own_kernels := getattr(getattr(torch.backends, "python_native", None), "triton", None):
        own_kernels.enabled = False
