"""Rounding activations to 8 bits, with a scale for each block of 32, into the layouts that `target` describes."""

from typing import Any

from llvmlite import ir

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen.intrinsics import fields, floats, inline, next_task, stack_floats
from potluck.backends.cpu.codegen.vectors import FLOAT, FLOATS, I8, I16, I32, I64, INTS, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF, LANES, PANEL, has_feature


def _round(v: Vectors, source: Value) -> tuple[Value, Value, list[Value]]:
    """A block of activations as bytes, their scale, and the sum of each half in each lane."""
    b = v.b
    parts = [v.load(v.at(source, lane, 4)) for lane in range(0, BLOCK, LANES)]
    bits = b.bitcast(FLOATS(1e-30), INTS)  # as an integer a NaN is the largest, so it reaches the scale and is not lost
    for part in parts:
        size = b.bitcast(v.call(f"llvm.fabs.v{LANES}f32", FLOATS, part), INTS)
        bits = v.call(f"llvm.smax.v{LANES}i32", INTS, size, bits)
    largest = b.bitcast(v.call(f"llvm.vector.reduce.smax.v{LANES}i32", I32, bits), FLOAT)
    factor = v.splat(b.fdiv(FLOAT(127), largest))
    whole = [_nearest(v, b.fmul(part, factor)) for part in parts]
    values = b.trunc(v.join(whole), ir.VectorType(I8, BLOCK))
    return values, b.fdiv(largest, FLOAT(127)), [b.add(*whole[:2]), b.add(*whole[2:])]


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
    shares = [v.splat(v.b.fmul(_scaled_sum(v, half, -1, scale), FLOAT(1 / 4))) for half in halves]
    for part, (vector, first) in enumerate(
        [(words, 0), (words, 4), (v.splat(scale), 0), *((one, 0) for one in shares)]
    ):
        v.store(v.pick(vector, range(first, first + 4)), v.at(target, part, layouts.SPAN_BLOCKS * HALF))


@inline
def _long_part(v: Vectors, source: Value, target: Value, part: Value) -> None:
    b, size = v.b, I64(layouts.SPAN_BLOCKS)
    values, scale, halves = _round(v, source)
    place = v.at(v.at(target, b.udiv(part, size), layouts.SPAN_BLOCKS * BLOCK), b.urem(part, size), HALF)
    split = [v.pick(values, range(first, first + HALF)) for first in (0, HALF)]
    for half, own in enumerate(split):
        v.store(own, v.at(place, half, layouts.SPAN_BLOCKS * HALF))
    for side, own in enumerate(v.weave(*split) if layouts.WEAVES else ()):
        place = v.at(v.at(target, b.urem(part, I64(4)), 2 * BLOCK), b.udiv(part, I64(4)), HALF)
        v.store(own, v.at(place, layouts.LONG_WOVEN + side * BLOCK))
    v.store(scale, v.at(v.at(target, layouts.LONG_SCALES), part, 4))
    sums = [_sum(v, half) for half in halves]
    v.store(b.add(*sums), v.at(v.at(target, layouts.LONG_SUMS), part, 4))
    v.store(v.vector_of([b.trunc(total, I16) for total in sums]), v.at(v.at(target, layouts.LONG_HALF_SUMS), part, 4))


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
    """Round contiguous x. The last panel, or a token's last span, is filled up with zeros."""
    x, tokens, blocks, out, layout = fields(job, 5)
    zeros, spans = stack_floats(BLOCK), (blocks + layouts.SPAN_BLOCKS - 1) // layouts.SPAN_BLOCKS
    for index in range(BLOCK):
        floats(zeros)[index] = 0
    while True:
        first = next_task(job) * PANEL
        if first >= tokens:
            return
        for token in range(first, first + PANEL if layout == layouts.AS_PANELS else min(tokens, first + PANEL)):
            for block in range(spans * layouts.SPAN_BLOCKS if layout == layouts.AS_SPANS else blocks):
                source = x + (token * blocks + block) * BLOCK * 4 if token < tokens and block < blocks else zeros
                if layout == layouts.AS_PANELS:
                    target = out + (first // PANEL * blocks + block) * layouts.PANEL_BLOCK_BYTES + token % PANEL * 4
                    _panel_block(source, target)
                elif layout == layouts.AS_LONG_BLOCKS:
                    _long_part(source, out + (token * blocks + block) // 8 * layouts.LONG_BYTES, block % 8)
                else:
                    span = token * spans + block // layouts.SPAN_BLOCKS
                    _span_block(source, out + span * layouts.SPAN_BYTES + block % layouts.SPAN_BLOCKS * HALF)
