"""The machine's own limits, measured without potluck's code, and the memory that this process has taken."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from bench.gpu.setting import Setting
from potluck.memory.process import peak_resident_bytes
from potluck.units import GIB, MIB

Figures = dict[str, Any]


def wait(device: str) -> None:
    torch.get_device_module(torch.device(device)).synchronize()


def rates(setting: Setting) -> Iterator[Figures]:
    """Bytes a second, and FLOP/s in bf16. Each buffer is many times as large as any cache."""
    device, on_card = setting.device, not setting.is_rehearsal
    size_bytes, side = (2 * GIB, 8192) if on_card else (16 * MIB, 256)

    def rate(amount: int, work: Callable[[], object]) -> float:
        times = []
        for _ in range(7):
            wait(device)
            start = time.perf_counter()
            for _ in range(4):
                work()
            wait(device)
            times.append((time.perf_counter() - start) / 4)
        return amount / statistics.median(times)

    name = (
        torch.cuda.get_device_name(device)
        if on_card
        else "A rehearsal, whose figures say nothing of a card: tiny models on the CPU"
    )
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    yield {"machine": f"{name}, with {torch.get_num_threads()} threads; {versions}"}
    source = torch.rand(size_bytes // 4, device=device)
    target = torch.empty_like(source)
    in_ram = torch.ones(size_bytes // 4, pin_memory=on_card)
    square = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    yield {
        "memory_rate": max(rate(size_bytes, source.sum), rate(2 * size_bytes, lambda: target.copy_(source))),
        "link_rate": rate(size_bytes, lambda: target.copy_(in_ram, non_blocking=True)),
        "ram_rate": rate(size_bytes, in_ram.sum),
        "flops": rate(2 * side**3, lambda: square @ square),
    }


class Peaks:
    """Make one before the card is first used. Other programs on the card must keep still meanwhile."""

    def __init__(self, setting: Setting) -> None:
        self._on_card = not setting.is_rehearsal
        self._others_bytes = _driver_used_bytes()

    def figures(self) -> Figures:
        torch_bytes = torch.cuda.max_memory_reserved() if self._on_card else 0
        now_bytes = torch.cuda.memory_reserved() if self._on_card else 0
        context_bytes = max(0, _driver_used_bytes() - self._others_bytes - now_bytes)
        vram = {"peak_vram_bytes": torch_bytes + context_bytes, "context_bytes": context_bytes}
        return vram | {"peak_ram_bytes": peak_resident_bytes()}


def _driver_used_bytes() -> int:
    """On all cards, as the driver may number them otherwise. Without NVIDIA's tool only torch's memory is seen."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        return sum(map(int, subprocess.check_output(query, text=True, timeout=10).split())) * MIB
    return 0


def profile(setting: Setting, step: Callable[[], object], steps: int) -> str:
    """The kernels that take most of a step, in a table. The profiler slows the host, so gaps look longer."""
    activities, devices = torch.profiler.ProfilerActivity, torch.autograd.DeviceType
    activity, device = (activities.CPU, devices.CPU) if setting.is_rehearsal else (activities.CUDA, devices.CUDA)
    with torch.profiler.profile(activities=[activity]) as profiler:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait(setting.device)
        step_ms = (time.perf_counter() - start) / steps * 1e3
    events = [
        (max(event.self_device_time_total, event.self_cpu_time_total) / steps / 1e3, event.count / steps, event.key)
        for event in profiler.key_averages()
        if event.device_type == device
    ]
    busy_ms, launches = sum(one[0] for one in events), sum(one[1] for one in events)
    lines = [f"{ms:9.3f} ms {count:7.1f} times  {name[:80]}" for ms, count, name in sorted(events, reverse=True)[:12]]
    return "\n".join([f"{step_ms:.2f} ms a step, with {busy_ms:.2f} ms in {launches:.0f} kernels and copies", *lines])
