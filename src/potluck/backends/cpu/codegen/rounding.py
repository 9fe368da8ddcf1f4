"""Rounding activations to 8 bits, with a scale for each block of 32, into the layouts that `integer` describes."""

from typing import Any

from potluck.backends.cpu.codegen.blocks import BYTES, CENTRES
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, I16, I32, INTS, Value, Vectors, inline, next_task
from potluck.backends.cpu.target import (
    AS_LONG_BLOCKS,
    AS_PANELS,
    BLOCK,
    LANES,
    LONG_BYTES,
    LONG_HALF_SCALES,
    LONG_OFFSETS,
    LONG_SCALES,
    PANEL,
    PANEL_BLOCK_BYTES,
    PANEL_HALF_SUMS,
    PANEL_SCALES,
    PANEL_SUMS,
    SPAN_BLOCKS,
    SPAN_BYTES,
)
from potluck.formats import Q4_0, Q6_K, Format

_Q4_0 = Q4_0.name


def _round(v: Vectors, source: Value) -> tuple[Value, Value, list[Value]]:
    """A block of activations as bytes, their scale, and the sum of each half in each lane."""
    b = v.b
    parts = [v.load(v.at(source, lane, 4)) for lane in range(0, BLOCK, LANES)]
    largest = FLOATS(1e-30)
    for part in parts:
        largest = v.maximum(v.call(f"llvm.fabs.v{LANES}f32", FLOATS, part), largest)
    largest = v.call(f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, largest)
    factor = v.splat(b.fdiv(FLOAT(127), largest))
    whole = [v.call("llvm.x86.avx.cvt.ps2dq.256", INTS, b.fmul(part, factor)) for part in parts]
    return b.trunc(v.join(whole), BYTES), b.fdiv(largest, FLOAT(127)), [b.add(*whole[:2]), b.add(*whole[2:])]


def _sum(v: Vectors, lanes: Value) -> Value:
    return v.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, lanes)


def _scaled_sum(v: Vectors, lanes: Value, times: int, scale: Value) -> Value:
    return v.b.fmul(v.b.sitofp(v.b.mul(_sum(v, lanes), I32(times)), FLOAT), scale)


def _emit_span_block(v: Vectors, format: Format, source: Value, target: Value) -> None:
    values, scale, halves = _round(v, source)
    words, offset = v.b.bitcast(values, INTS), _scaled_sum(v, v.b.add(*halves), -CENTRES[Q4_0] // 4, scale)  # 4 lanes
    for part, (vector, first) in enumerate([(words, 0), (words, 4), (v.splat(scale), 0), (v.splat(offset), 0)]):
        v.store(v.pick(vector, range(first, first + 4)), v.at(target, part, SPAN_BYTES // 4))


def _emit_long_part(v: Vectors, format: Format, source: Value, target: Value, part: Value) -> None:
    values, scale, halves = _round(v, source)
    v.store(values, v.at(target, part, BLOCK))
    v.store(scale, place := v.at(v.at(target, LONG_SCALES), part, 4))
    v.store(_scaled_sum(v, v.b.add(*halves), -1, scale), v.at(place, 8, 4))
    for index, half in enumerate(halves):
        place = v.at(v.at(target, part, 8), index, 4)
        v.store(scale, v.at(place, LONG_HALF_SCALES))
        v.store(_scaled_sum(v, half, -CENTRES[Q6_K], scale), v.at(place, LONG_OFFSETS))


def _emit_panel_block(v: Vectors, format: Format, source: Value, target: Value) -> None:
    b, (values, scale, halves) = v.b, _round(v, source)
    for group in range(8):
        v.store(b.extract_element(b.bitcast(values, INTS), I32(group)), v.at(target, group, PANEL * 4))
    for row, half in enumerate(halves, PANEL_HALF_SUMS):
        for word, mask in enumerate(([-1, -1, 0, 0] * 2, [0, 0, -1, -1] * 2)):
            v.store(b.trunc(_sum(v, b.and_(half, INTS(mask))), I16), v.at(target, row * PANEL * 4 + 2 * word))
    v.store(scale, v.at(target, PANEL_SCALES, PANEL * 4))
    v.store(_scaled_sum(v, b.add(*halves), 1, scale), v.at(target, PANEL_SUMS, PANEL * 4))


_span_block, _long_part, _panel_block = inline(_emit_span_block), inline(_emit_long_part), inline(_emit_panel_block)


def rounding_kernel() -> Any:
    """Round contiguous x into memory that is all zeros."""

    def round_activations(job: Any) -> None:
        x, tokens, blocks, out, layout = job[1], job[2], job[3], job[4], job[5]
        while True:
            panel = next_task(job)
            if panel * PANEL >= tokens:
                return
            for token in range(panel * PANEL, min(tokens, (panel + 1) * PANEL)):
                for block in range(blocks):
                    source = x + (token * blocks + block) * BLOCK * 4
                    if layout == AS_PANELS:
                        target = out + (panel * blocks + block) * PANEL_BLOCK_BYTES + token % PANEL * 4
                        _panel_block(_Q4_0, (source, target))
                    elif layout == AS_LONG_BLOCKS:
                        _long_part(_Q4_0, (source, out + (token * blocks + block) // 8 * LONG_BYTES, block % 8))
                    else:
                        span = token * ((blocks + SPAN_BLOCKS - 1) // SPAN_BLOCKS) + block // SPAN_BLOCKS
                        _span_block(_Q4_0, (source, out + span * SPAN_BYTES + block % SPAN_BLOCKS * 16))

    return round_activations
