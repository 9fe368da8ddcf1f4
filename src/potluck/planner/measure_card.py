"""Measuring an accelerator, by timing the same matmuls that a pass runs. Each result is kept in the cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.generic.quantise import dtype_of
from potluck.formats import FLOAT_FORMATS, Format
from potluck.planner.cost import Processor
from potluck.planner.measure import CALLS, Sample, Work, elapsed_s, remember_rates, sample_bytes, typical_s
from potluck.units import MIB

_COLUMNS, _BATCH, _BATCH_ROWS, _LEAST_ROWS = 4096, 512, 16384, 16
_SAMPLE_BYTES = 512 * MIB  # four times the largest cards' caches
_LEAST_BYTES = 4 * MIB
_LINK_BYTES = 64 * MIB
_LONG_S = 0.02  # work that takes this long hides the cost of launching it, and of waiting for it
_MOST_REPEATS = 256


def measure_card(
    card: Accelerator, format: Format, dtype: torch.dtype, room_bytes: int, ram_bytes: int, training: bool = False
) -> Processor | None:
    """None if the card runs out of memory even with the smallest sample."""
    key = (card.identity, format.name, dtype, training)
    size_bytes = sample_bytes(room_bytes, _SAMPLE_BYTES)
    while size_bytes >= _LEAST_BYTES:
        try:
            rates = remember_rates(
                key, size_bytes, partial(_rates, card, format, dtype, size_bytes, ram_bytes, training)
            )
            memory_rate, flops, link_rate, call_s, replay_s, unpack_s = rates
            return Processor(room_bytes, memory_rate, flops, link_rate, call_s, replay_s=replay_s, unpack_s=unpack_s)
        except RuntimeError as error:
            if not card.is_full(error):
                raise
            size_bytes //= 2
        finally:
            card.release()
    return None


def _rates(
    card: Accelerator, format: Format, dtype: torch.dtype, size_bytes: int, ram_bytes: int, training: bool
) -> list[float]:
    sample = Sample(card, card.allocate(size_bytes), format, dtype, _COLUMNS, training).filled()
    row_bytes = format.size_bytes(_COLUMNS)
    flops = (
        2 * _BATCH * _COLUMNS * _rows_a_second(card, partial(sample.multiplying, _BATCH), min(sample.rows, _BATCH_ROWS))
    )
    memory_rate = row_bytes * _rows_a_second(card, partial(sample.multiplying, 1), sample.rows)
    smallest_s = typical_s(sample.multiplying(1, _LEAST_ROWS), card.synchronize, CALLS)

    # With weights in the activations' own format, a matmul is about one launch on any path.
    own = next(one for one in FLOAT_FORMATS if dtype_of(one) == dtype)
    plain = replace(sample, format=own).filled()
    call_s = min(smallest_s, typical_s(plain.multiplying(1, _LEAST_ROWS), card.synchronize, CALLS))
    values = plain.data.view(dtype)
    if training:  # where it is activations and state that go through memory
        memory_rate = size_bytes / _queued_s(card, values.neg_)
    replay_s = min(call_s, _replay_s(card, values[:_COLUMNS])) if card.kernels else 0.0
    return [memory_rate, flops, _link_rate(card, sample.data, ram_bytes), call_s, replay_s, smallest_s - call_s]


def _rows_a_second(card: Accelerator, multiplying: Callable[[int], Work], most_rows: int) -> float:
    """With as many rows as there are, so that no cache holds them, unless the card is so slow that fewer will do."""
    rows = min(_LEAST_ROWS, most_rows)
    while rows < most_rows:
        work = multiplying(rows)
        work()  # which may compile
        if min(elapsed_s(work, card.synchronize) for _ in range(2)) > _LONG_S:
            break
        rows = min(most_rows, 8 * rows)
    return rows / _queued_s(card, multiplying(rows))


def _queued_s(card: Accelerator, work: Work) -> float:
    """The time of work that is queued many times over, so that each launch overlaps the work before it."""
    work()
    repeats = 1
    while repeats < _MOST_REPEATS and repeats * elapsed_s(work, card.synchronize, repeats) < _LONG_S:
        repeats *= 2
    return typical_s(work, card.synchronize, repeats)


def _replay_s(card: Accelerator, values: torch.Tensor) -> float:
    """The time of one small launch in a graph, which is also the gap between any two kernels."""

    def work() -> None:
        for _ in range(CALLS):
            values.neg_()

    work()
    card.synchronize()
    return _queued_s(card, card.capture(work)) / CALLS


def _link_rate(card: Accelerator, target: torch.Tensor, ram_bytes: int) -> float:
    """A streamed tile is copied twice, into staging and across the link. The two overlap."""
    size = min(len(target), sample_bytes(ram_bytes // 2, _LINK_BYTES))
    source, staging = torch.ones(size, dtype=torch.uint8), card.staging(size)
    gather = typical_s(lambda: staging.copy_(source))
    send = typical_s(lambda: card.copy(staging, target[:size], card.mark_compute()), card.synchronize)
    return size / max(gather, send)
