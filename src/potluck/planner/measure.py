"""Measuring processors, by timing the same code that a pass runs. Each result is kept in the cache."""

import platform
import statistics
import time
from collections.abc import Callable

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.cpu.loader import kernels_digest
from potluck.backends.cpu.matmul import CpuMatmul, ExactCpuMatmul
from potluck.backends.generic.matmul import Matmul
from potluck.backends.generic.quantise import dtype_of
from potluck.cache import remember
from potluck.formats import FUSED_FORMATS, Format
from potluck.memory.buffers import allocate
from potluck.planner.cost import Processor
from potluck.units import MIB, round_up

_COLUMNS, _BATCH, _BATCH_ROWS, _CALLS = 2048, 256, 2048, 50
_SAMPLE_BYTES = 256 * MIB  # more than most processors' caches
_EXPANDED_BYTES = MIB  # enough of a format that has no kernel
_EVICTING_BYTES = 8 * MIB  # more than the cores' own caches
_LEAST_TRIALS, _MOST_TRIALS, _TRIALS_S = 3, 25, 0.2
Wait = Callable[[], None]


def measure_cpu(format: Format, room_bytes: int, training: bool = False) -> Processor:
    """Its link is the disk, which is not measured here. In training, its memory's rate is that of torch's own loops."""

    def measure() -> list[float]:
        data = _fill(allocate(_sample_bytes(room_bytes) if format in FUSED_FORMATS else _EXPANDED_BYTES), format)
        if not training:
            return [*_rates(CpuMatmul, data, format, torch.float32, lambda: None)[:2], _cold_call_s(data, format)]
        flops, call_s = _arithmetic(ExactCpuMatmul, data, format, torch.float32, lambda: None)
        values = data.view(torch.float32).fill_(1)
        return [len(data) / _typical(values.neg_, lambda: None), flops, call_s]

    key = _key("cpu", format, (torch.get_num_threads(), training), room_bytes)
    memory_rate, flops, call_s = remember("rates", key, measure)
    return Processor(room_bytes, memory_rate, flops, 0, call_s)


def measure_card(card: Accelerator, format: Format, dtype: torch.dtype, room_bytes: int, ram_bytes: int) -> Processor:
    def measure() -> list[float]:
        size_bytes = _sample_bytes(room_bytes) if format in FUSED_FORMATS else _EXPANDED_BYTES
        data = _fill(torch.empty(size_bytes, dtype=torch.uint8, device=card.device), format)
        return [*_rates(Matmul, data, format, dtype, card.synchronize), _link_rate(card, data, ram_bytes)]

    memory_rate, flops, call_s, link_rate = remember("rates", _key(card.name, format, dtype, room_bytes), measure)
    card.release()
    return Processor(room_bytes, memory_rate, flops, link_rate, call_s)


def _key(name: str, format: Format, setting: object, room_bytes: int) -> str:
    machine = (platform.node(), torch.__version__, kernels_digest())
    return repr(("processor", machine, name, format.name, setting, _sample_bytes(room_bytes)))


def _sample_bytes(room_bytes: int) -> int:
    """A power of two, so that budgets share their measurements."""
    return min(_SAMPLE_BYTES, 1 << (round_up(max(1, room_bytes // 2), 4 * MIB).bit_length() - 1))


def _fill(data: torch.Tensor, format: Format) -> torch.Tensor:
    if format.quantised:  # in every format, these bytes are ordinary numbers
        return data.fill_(0x21)
    row = torch.linspace(-0.01, 0.01, _COLUMNS).to(dtype_of(format)).view(torch.uint8)
    data[: len(data) // len(row) * len(row)].view(-1, len(row)).copy_(row.to(data.device))
    return data


def _rates(matmul: type[Matmul], data: torch.Tensor, format: Format, dtype: torch.dtype, wait: Wait) -> list[float]:
    """Bytes a second for one token, FLOP/s for a batch, and the seconds of the smallest matmul."""
    rows = len(data) // format.size_bytes(_COLUMNS)
    seconds = _typical(_multiplying(matmul, data, format, dtype, 1, rows), wait)
    return [len(data) / seconds, *_arithmetic(matmul, data, format, dtype, wait)]


def _arithmetic(
    matmul: type[Matmul], data: torch.Tensor, format: Format, dtype: torch.dtype, wait: Wait
) -> tuple[float, float]:
    rows = min(len(data) // format.size_bytes(_COLUMNS), _BATCH_ROWS * (1 if data.is_cpu else 16))
    tokens = _BATCH * (1 if data.is_cpu else 4)
    flops = 2 * tokens * rows * _COLUMNS / _typical(_multiplying(matmul, data, format, dtype, tokens, rows), wait)
    smallest = _multiplying(matmul, data, format, dtype, 1, 4)
    return flops, _typical(lambda: [smallest() for _ in range(_CALLS)], wait) / _CALLS


def _cold_call_s(data: torch.Tensor, format: Format) -> float:
    """In decoding, each matmul's weights push the interpreter out of the caches, which makes it twice as slow."""
    rows = min(len(data), _EVICTING_BYTES) // format.size_bytes(_COLUMNS)
    large, smallest = (_multiplying(CpuMatmul, data, format, torch.float32, 1, count) for count in (rows, 4))
    return _typical(smallest, lambda: None, large)


def _multiplying(
    matmul: type[Matmul], data: torch.Tensor, format: Format, dtype: torch.dtype, tokens: int, rows: int
) -> Callable[[], None]:
    x, part = torch.ones(tokens, _COLUMNS, dtype=dtype, device=data.device), data[: rows * format.size_bytes(_COLUMNS)]
    return lambda: matmul(x, rows, _COLUMNS).add(part, format, 0, rows)


def _link_rate(card: Accelerator, target: torch.Tensor, ram_bytes: int) -> float:
    """A streamed tile is copied twice, into staging and across the link. The two overlap."""
    size = min(len(target), _sample_bytes(ram_bytes // 2))
    source, staging = torch.ones(size, dtype=torch.uint8), card.staging(size)
    gather = _typical(lambda: staging.copy_(source), lambda: None)
    send = _typical(lambda: card.copy(staging, target[:size], card.mark_compute()), card.synchronize)
    return size / max(gather, send)


def _typical(work: Callable[[], object], wait: Wait, before: Wait = lambda: None) -> float:
    """The median, as a model has to live with this machine's interruptions too. The first call may compile."""
    work()
    times: list[float] = []
    while len(times) < _LEAST_TRIALS or (len(times) < _MOST_TRIALS and sum(times) < _TRIALS_S):
        before()
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
