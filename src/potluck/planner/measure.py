"""Measuring processors, by timing the same code that a pass runs."""

import contextlib
import platform
import time
from collections.abc import Callable

import torch

from potluck.cache import remember
from potluck.errors import PotluckError
from potluck.formats import Format
from potluck.kernels.product import CpuProduct, Product
from potluck.kernels.quantise import dtype_of
from potluck.memory.accelerator import Accelerator
from potluck.memory.buffers import allocate
from potluck.memory.spill import explained, open_spill
from potluck.planner.placement import Processor
from potluck.units import MIB, round_up

_COLUMNS = 2048
_SAMPLE_BYTES = 128 * MIB  # more than most processors' caches
_BATCH = 256


def measure_cpu(format: Format, room_bytes: int, disk_rate: float) -> Processor:
    def measure() -> list[float]:
        return _rates(CpuProduct, _sample(format, room_bytes, torch.device("cpu")), format, torch.float32, lambda: None)

    memory_rate, flops = remember("rates", _key("cpu", format, torch.get_num_threads(), room_bytes), measure)
    return Processor(room_bytes, memory_rate, flops, disk_rate)


def measure_card(card: Accelerator, format: Format, dtype: torch.dtype, room_bytes: int, ram_bytes: int) -> Processor:
    def measure() -> list[float]:
        data = _sample(format, room_bytes, card.device)
        return [*_rates(Product, data, format, dtype, card.synchronize), _link_rate(card, data, ram_bytes)]

    memory_rate, flops, link_rate = remember("rates", _key(card.name, format, dtype, room_bytes), measure)
    card.release()
    return Processor(room_bytes, memory_rate, flops, link_rate)


def measure_spilling() -> float:
    """Bytes a second that can be written to the spill folder, or 0 if nothing can spill there."""

    def measure() -> float:
        buffer = allocate(4 * MIB).fill_(1)
        with contextlib.closing(open_spill()) as file, explained():
            start = time.perf_counter()
            for offset in range(0, _SAMPLE_BYTES // 2, len(buffer)):
                file.write(offset, buffer)
            file.sync()
            return _SAMPLE_BYTES // 2 / (time.perf_counter() - start)

    try:
        return remember("rates", repr((platform.node(), "spilling")), measure)
    except PotluckError:
        return 0.0


def _key(name: str, format: Format, setting: object, room_bytes: int) -> str:
    return repr((platform.node(), torch.__version__, name, format.name, setting, _sample_bytes(room_bytes)))


def _sample_bytes(room_bytes: int) -> int:
    return min(_SAMPLE_BYTES, round_up(max(1, room_bytes // 4), 4 * MIB))


def _sample(format: Format, room_bytes: int, device: torch.device) -> torch.Tensor:
    count = _sample_bytes(room_bytes) // format.block_bytes
    return torch.full((count,), 0.01, dtype=dtype_of(format), device=device).view(torch.uint8)


def _rates(
    product: type[Product], data: torch.Tensor, format: Format, dtype: torch.dtype, wait: Callable[[], None]
) -> list[float]:
    """Bytes a second for one token, and FLOP/s for a batch."""
    row_bytes = format.size_bytes(_COLUMNS)

    def seconds(tokens: int, rows: int) -> float:
        x = torch.ones(tokens, _COLUMNS, dtype=dtype, device=data.device)
        return _best(lambda: product(x, rows, _COLUMNS).add(data[: rows * row_bytes], format, 0, rows), wait)

    rows = len(data) // row_bytes
    few = min(rows, 8192)
    return [len(data) / seconds(1, rows), 2 * _BATCH * few * _COLUMNS / seconds(_BATCH, few)]


def _link_rate(card: Accelerator, target: torch.Tensor, ram_bytes: int) -> float:
    """A streamed tile is copied twice, into staging and across the link. The two overlap."""
    size = min(len(target), _sample_bytes(ram_bytes))
    source, staging = torch.ones(size, dtype=torch.uint8), card.staging(size)
    gather = _best(lambda: staging.copy_(source), lambda: None)
    send = _best(lambda: card.copy(staging, target[:size], card.mark_compute()), card.synchronize)
    return size / max(gather, send)


def _best(work: Callable[[], object], wait: Callable[[], None]) -> float:
    times = []
    for _ in range(4):
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)
