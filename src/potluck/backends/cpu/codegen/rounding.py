"""Rounding activations to 8 bits, with a scale for each block of 32, into the layouts that `target` describes."""

from typing import Any

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen.blocks import BYTES, CENTRES
from potluck.backends.cpu.codegen.intrinsics import fields, inline, next_task
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, I16, I32, INTS, Value, Vectors
from potluck.backends.cpu.target import BLOCK, LANES, PANEL, has_feature
from potluck.formats import Q4_0, Q6_K


def _round(v: Vectors, source: Value) -> tuple[Value, Value, list[Value]]:
    """A block of activations as bytes, their scale, and the sum of each half in each lane."""
    b = v.b
    parts = [v.load(v.at(source, lane, 4)) for lane in range(0, BLOCK, LANES)]
    largest = FLOATS(1e-30)
    for part in parts:
        largest = v.maximum(v.call(f"llvm.fabs.v{LANES}f32", FLOATS, part), largest)
    largest = v.call(f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, largest)
    factor = v.splat(b.fdiv(FLOAT(127), largest))
    whole = [_nearest(v, b.fmul(part, factor)) for part in parts]
    return b.trunc(v.join(whole), BYTES), b.fdiv(largest, FLOAT(127)), [b.add(*whole[:2]), b.add(*whole[2:])]


def _nearest(v: Vectors, values: Value) -> Value:
    """The nearest integers, with ties to even."""
    if has_feature("dotprod"):
        return v.call_neon("fcvtns.v4i32.v4f32", values)
    return v.call("llvm.x86.avx.cvt.ps2dq.256", INTS, values)


def _sum(v: Vectors, lanes: Value) -> Value:
    return v.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, lanes)


def _scaled_sum(v: Vectors, lanes: Value, times: int, scale: Value) -> Value:
    return v.b.fmul(v.b.sitofp(v.b.mul(_sum(v, lanes), I32(times)), FLOAT), scale)


@inline
def _span_block(v: Vectors, source: Value, target: Value) -> None:
    values, scale, halves = _round(v, source)
    words = v.b.bitcast(values, INTS)
    offset = _scaled_sum(v, v.b.add(*halves), -CENTRES[Q4_0] // 4, scale)  # shared between 4 lanes
    for part, (vector, first) in enumerate([(words, 0), (words, 4), (v.splat(scale), 0), (v.splat(offset), 0)]):
        v.store(v.pick(vector, range(first, first + 4)), v.at(target, part, layouts.SPAN_BYTES // 4))


@inline
def _long_part(v: Vectors, source: Value, target: Value, part: Value) -> None:
    values, scale, halves = _round(v, source)
    v.store(values, v.at(target, part, BLOCK))
    place = v.at(v.at(target, layouts.LONG_SCALES), part, 4)
    v.store(scale, place)
    v.store(_scaled_sum(v, v.b.add(*halves), -1, scale), v.at(place, 8, 4))
    for index, half in enumerate(halves):
        place = v.at(v.at(target, part, 8), index, 4)
        v.store(scale, v.at(place, layouts.LONG_HALF_SCALES))
        v.store(_scaled_sum(v, half, -CENTRES[Q6_K], scale), v.at(place, layouts.LONG_OFFSETS))


@inline
def _panel_block(v: Vectors, source: Value, target: Value) -> None:
    b = v.b
    values, scale, halves = _round(v, source)
    for group in range(8):
        v.store(b.extract_element(b.bitcast(values, INTS), I32(group)), v.at(target, group, PANEL * 4))
    for row, half in enumerate(halves, layouts.PANEL_HALF_SUMS):
        for word, mask in enumerate(([-1, -1, 0, 0] * 2, [0, 0, -1, -1] * 2)):
            v.store(b.trunc(_sum(v, b.and_(half, INTS(mask))), I16), v.at(target, row * PANEL * 4 + 2 * word))
    v.store(scale, v.at(target, layouts.PANEL_SCALES, PANEL * 4))
    v.store(_scaled_sum(v, b.add(*halves), 1, scale), v.at(target, layouts.PANEL_SUMS, PANEL * 4))


def rounding_kernel(job: Any) -> None:
    """Round contiguous x into memory that is all zeros."""
    x, tokens, blocks, out, layout = fields(job, 5)
    while True:
        first = next_task(job) * PANEL
        if first >= tokens:
            return
        for token in range(first, min(tokens, first + PANEL)):
            for block in range(blocks):
                source = x + (token * blocks + block) * BLOCK * 4
                if layout == layouts.AS_PANELS:
                    target = out + (first // PANEL * blocks + block) * layouts.PANEL_BLOCK_BYTES + token % PANEL * 4
                    _panel_block(source, target)
                elif layout == layouts.AS_LONG_BLOCKS:
                    _long_part(source, out + (token * blocks + block) // 8 * layouts.LONG_BYTES, block % 8)
                else:
                    span = (
                        token * ((blocks + layouts.SPAN_BLOCKS - 1) // layouts.SPAN_BLOCKS)
                        + block // layouts.SPAN_BLOCKS
                    )
                    _span_block(source, out + span * layouts.SPAN_BYTES + block % layouts.SPAN_BLOCKS * 16)
