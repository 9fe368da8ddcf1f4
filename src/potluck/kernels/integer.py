"""Integer arithmetic for Q4_0 on AVX2. Activations are rounded to 8 bits, with a scale for each block of 32.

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
    Value,
    Vectors,
    has_feature,
    inline,
)  # fmt: skip

BYTES, WORDS = ir.VectorType(I8, 32), ir.VectorType(I16, 16)
PANEL = 2 * LANES  # tokens
# A block of one token: 32 bytes, the scale, and the offset's share for each lane.
ROW_BLOCK_BYTES = 40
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
    return v.call("llvm.x86.avx2.pmadd.ub.sw", WORDS, unsigned, signed)


def add_pairs(v: Vectors, words: Value) -> Value:
    return v.b.sitofp(v.call("llvm.x86.avx2.pmadd.wd", INTS, words, WORDS(1)), FLOATS)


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
    halves = [b.shuffle_vector(*pair, ir.VectorType(I32, 16)(list(range(16)))) for pair in (whole[:2], whole[2:])]
    joined = b.shuffle_vector(*halves, ir.VectorType(I32, 32)(list(range(32))))
    return b.trunc(joined, BYTES), b.fdiv(largest, FLOAT(127)), b.add(b.add(*whole[:2]), b.add(*whole[2:]))


def _sum(v: Vectors, lanes: Value) -> Value:
    return v.call(f"llvm.vector.reduce.add.v{LANES}i32", I32, lanes)


def _emit_row_block(v: Vectors, format: Format, source: Value, target: Value) -> None:
    values, scale, sums = _round(v, source)
    v.store(values, target)
    v.store(scale, v.at(target, 32))
    v.store(v.b.fmul(v.b.sitofp(v.b.neg(_sum(v, sums)), FLOAT), scale), v.at(target, 36))  # times 8, over 8 lanes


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
    """Round contiguous x, as rows or as panels."""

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
                        _row_block(_Q4_0, (source, out + (token * blocks + block) * ROW_BLOCK_BYTES))

    return Kernel(round_activations)
