"""Integer arithmetic for Q4_0 on x86. Activations are rounded to 8 bits, with a scale for each block of 32.

Weights are multiplied as they are stored, 0 to 15. What that adds for the offset of 8 depends on the activations
alone, so it is worked out once, when they are rounded.
"""

from functools import cache
from typing import Any

from llvmlite import ir

from potluck.formats import Q4_0, Format
from potluck.kernels.jit import Kernel, next_task
from potluck.kernels.vectors import (
    BLOCK,
    FLOAT,
    FLOATS,
    I8,
    I16,
    I32,
    INTS,
    LANES,
    WIDE_LANES,
    Value,
    Vectors,
    has_feature,
    inline,
)  # fmt: skip

BYTES = ir.VectorType(I8, BLOCK)
PANEL = 2 * LANES  # tokens
# A span is as many blocks as a vector holds of their packed weights. For one token it is four vectors, in which each
# block has 16 bytes: its first half, its second half, its scale, and each lane's share of the offset.
SPAN_BLOCKS = WIDE_LANES // 4
SPAN_BYTES = 4 * WIDE_LANES * 4
# A block of a panel: 8 groups of 4 bytes from each token, two 16-bit offsets for each token, and each one's scale.
PANEL_BLOCK_BYTES = 10 * PANEL * 4
_Q4_0 = Q4_0.name


def rounds_activations(format: Format) -> bool:
    return format == Q4_0 and has_feature("avx2")


def levels(v: Vectors, block: Value) -> Value:
    """The 32 stored values of a block of weights."""
    packed = v.load(v.at(block, 2), ir.VectorType(I32, 4))
    both = v.b.lshr(v.b.shuffle_vector(packed, packed, INTS([0, 1, 2, 3] * 2)), INTS([0] * 4 + [4] * 4))
    return v.b.bitcast(v.b.and_(both, INTS(0x0F0F0F0F)), BYTES)


def multiply_pairs(v: Vectors, unsigned: Value, signed: Value) -> Value:
    name = "avx2.pmadd.ub.sw" if v.lanes == LANES else "avx512.pmaddubs.w.512"
    return v.call(f"llvm.x86.{name}", ir.VectorType(I16, 2 * v.lanes), unsigned, signed)


def add_pairs(v: Vectors, words: Value) -> Value:
    name = "avx2.pmadd.wd" if v.lanes == LANES else "avx512.pmaddw.d.512"
    return v.b.sitofp(v.call(f"llvm.x86.{name}", v.ints, words, words.type(1)), v.floats)


def add_span(v: Vectors, rows: list[list[Value]], inputs: list[Value], sums: list[list[Value]]) -> None:
    """sums[row][token] += a row's span, given as its blocks' addresses, times a token's."""
    b, kind = v.b, ir.VectorType(I8, 4 * v.lanes)
    for blocks, totals in zip(rows, sums, strict=True):
        packed = v.join([v.load(v.at(block, 2), ir.VectorType(I32, 4)) for block in blocks])
        halves = [b.bitcast(b.and_(half, v.ints(0x0F0F0F0F)), kind) for half in (packed, b.lshr(packed, v.ints(4)))]
        scales = v.scale(blocks[0])
        for index, block in enumerate(blocks[1:], 1):
            own = v.vector(ir.IntType(1))([lane // 4 == index for lane in range(v.lanes)])
            scales = b.select(own, v.scale(block), scales)
        for total, input in zip(totals, inputs, strict=True):
            first, second, factor, offset = (v.at(input, part, 4 * v.lanes) for part in range(4))
            pairs = [
                multiply_pairs(v, halves[0], v.load(first, kind)),
                multiply_pairs(v, halves[1], v.load(second, kind)),
            ]
            v.accumulate(total, v.multiply_add(add_pairs(v, b.add(*pairs)), v.load(factor), v.load(offset)), scales)


def _round(v: Vectors, source: Value) -> tuple[Value, Value, Value]:
    """A block of activations as bytes, their scale, and their sum in each lane."""
    b = v.b
    parts = [v.load(v.at(source, lane, 4)) for lane in range(0, BLOCK, LANES)]
    largest = FLOATS(1e-30)
    for part in parts:
        largest = v.maximum(v.call(f"llvm.fabs.v{LANES}f32", FLOATS, part), largest)
    largest = v.call(f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, largest)
    factor = v.splat(b.fdiv(FLOAT(127), largest))
    whole = [v.call("llvm.x86.avx.cvt.ps2dq.256", INTS, b.fmul(part, factor)) for part in parts]
    return b.trunc(v.join(whole), BYTES), b.fdiv(largest, FLOAT(127)), b.add(b.add(*whole[:2]), b.add(*whole[2:]))


def _sum(v: Vectors, lanes: Value) -> Value:
    return v.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, lanes)


def _emit_row_block(v: Vectors, format: Format, source: Value, target: Value) -> None:
    values, scale, sums = _round(v, source)
    words = v.b.bitcast(values, INTS)
    offset = v.b.fmul(v.b.sitofp(v.b.mul(_sum(v, sums), I32(-2)), FLOAT), scale)  # times 8, over 4 lanes
    for part, (vector, first) in enumerate([(words, 0), (words, 4), (v.splat(scale), 0), (v.splat(offset), 0)]):
        quarter = v.b.shuffle_vector(vector, vector, ir.VectorType(I32, 4)(list(range(first, first + 4))))
        v.store(quarter, v.at(target, part, SPAN_BYTES // 4))


def _emit_panel_block(v: Vectors, format: Format, source: Value, target: Value) -> None:
    b = v.b
    values, scale, sums = _round(v, source)
    for group in range(8):
        v.store(b.extract_element(b.bitcast(values, INTS), I32(group)), v.at(target, group, PANEL * 4))
    for half, mask in enumerate(([-1, -1, 0, 0] * 2, [0, 0, -1, -1] * 2)):
        offset = b.trunc(b.mul(_sum(v, b.and_(sums, INTS(mask))), I32(-8)), I16)
        v.store(offset, v.at(target, 8 * PANEL * 4 + 2 * half))
    v.store(scale, v.at(target, 9 * PANEL * 4))


_row_block, _panel_block = inline(_emit_row_block), inline(_emit_panel_block)


@cache
def rounding_kernel() -> Kernel:
    """Round contiguous x, as rows of spans or as panels, into memory that is all zeros."""

    def round_activations(job: Any) -> None:
        x, tokens, blocks, out, as_panels = job[1], job[2], job[3], job[4], job[5]
        while True:
            panel = next_task(job)
            if panel * PANEL >= tokens:
                return
            for token in range(panel * PANEL, min(tokens, (panel + 1) * PANEL)):
                for block in range(blocks):
                    source = x + (token * blocks + block) * BLOCK * 4
                    if as_panels:
                        target = out + (panel * blocks + block) * PANEL_BLOCK_BYTES + token % PANEL * 4
                        _panel_block(_Q4_0, (source, target))
                    else:
                        span = token * ((blocks + SPAN_BLOCKS - 1) // SPAN_BLOCKS) + block // SPAN_BLOCKS
                        _row_block(_Q4_0, (source, out + span * SPAN_BYTES + block % SPAN_BLOCKS * 16))

    return Kernel(round_activations)
