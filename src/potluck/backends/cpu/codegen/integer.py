"""Integer arithmetic for Q4_0 and the K-quants, on activations that `rounding` has made 8-bit.

Weights are multiplied as they are stored, unsigned. What that adds for their offset depends on the activations
alone, so it is worked out once, when they are rounded. No level is above 63, so ARM's signed `sdot` serves too.
"""

from llvmlite import ir

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen.blocks import levels_of
from potluck.backends.cpu.codegen.vectors import FLOAT, I8, I16, I32, I64, Value, Vectors
from potluck.backends.cpu.target import BLOCK, LANES, WIDE_LANES, has_feature
from potluck.formats import Q6_K, Format

_SIXTEEN = ir.VectorType(FLOAT, 16)


def has_dot_product() -> bool:
    """Whether `multiply_fours` is one instruction: x86's VNNI or ARM's `sdot`."""
    return has_feature("dotprod") or has_feature("avx512vnni" if WIDE_LANES == 16 else "avxvnni")


def multiply_fours(v: Vectors, total: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each lane the products of its four bytes."""
    if has_feature("dotprod"):
        return v.call_neon("sdot.v4i32.v16i8", total, unsigned, signed)
    if not has_dot_product():
        return v.b.add(total, add_pairs(v, multiply_pairs(v, unsigned, signed)))
    operands = v.b.bitcast(unsigned, v.ints), v.b.bitcast(signed, v.ints)
    return v.call(f"llvm.x86.avx512.vpdpbusd.{32 * v.lanes}", v.ints, total, *operands)


def multiply_pairs(v: Vectors, unsigned: Value, signed: Value) -> Value:
    name = "avx2.pmadd.ub.sw" if v.lanes == LANES else "avx512.pmaddubs.w.512"
    return v.call(f"llvm.x86.{name}", ir.VectorType(I16, 2 * v.lanes), unsigned, signed)


def add_pairs(v: Vectors, words: Value) -> Value:
    if has_feature("dotprod"):
        return v.call_neon("saddlp.v4i32.v8i16", words)
    name = "avx2.pmadd.wd" if v.lanes == LANES else "avx512.pmaddw.d.512"
    return v.call(f"llvm.x86.{name}", v.ints, words, words.type(1))


def add_span(v: Vectors, rows: list[list[Value]], inputs: list[Value], sums: list[list[Value]]) -> None:
    """sums[row][token] += a row's span, given as its blocks' addresses, times a token's."""
    b, kind = v.b, ir.VectorType(I8, 4 * v.lanes)
    for blocks, totals in zip(rows, sums, strict=True):
        packed = v.join([v.load(v.at(block, 2), ir.VectorType(I32, 4)) for block in blocks])
        halves = [b.bitcast(b.and_(half, v.ints(0x0F0F0F0F)), kind) for half in (packed, b.lshr(packed, v.ints(4)))]
        scales = v.splat(v.half(blocks[0]))
        for index, block in enumerate(blocks[1:], 1):
            own = v.vector(ir.IntType(1))([lane // 4 == index for lane in range(v.lanes)])
            scales = b.select(own, v.splat(v.half(block)), scales)
        for total, input in zip(totals, inputs, strict=True):
            first, second, factor, offset = (v.at(input, part, 4 * v.lanes) for part in range(4))
            products = b.sitofp(_multiply_nibbles(v, halves, [first, second]), v.floats)
            v.accumulate(total, v.multiply_add(products, v.load(factor), v.load(offset)), scales)


def _multiply_nibbles(v: Vectors, halves: list[Value], inputs: list[Value]) -> Value:
    """The sum of two `multiply_fours`, with the bytes at two addresses. Products of 4-bit levels add up in 16 bits."""
    operands = [(half, v.load(input, half.type)) for half, input in zip(halves, inputs, strict=True)]
    if has_feature("dotprod"):
        return multiply_fours(v, multiply_fours(v, v.ints(None), *operands[0]), *operands[1])
    return add_pairs(v, v.b.add(*(multiply_pairs(v, *pair) for pair in operands)))


def add_long_block(v: Vectors, format: Format, block: Value, inputs: list[Value], sums: list[Value]) -> None:
    """sums[token] += a K-quant's block times a token's inputs."""
    b, size = v.b, 4 * v.lanes
    factors = _factors(v, format, block)
    parts = [[I64(part) for part in range(at // BLOCK, (at + size) // BLOCK)] for at in range(0, format.block, size)]
    levels = [levels_of(v, format, block, own) for own in parts]
    place, scaled = (layouts.LONG_HALF_SCALES, 16) if format == Q6_K else (layouts.LONG_SCALES, BLOCK)
    for total, input in zip(sums, inputs, strict=True):
        scales = b.fmul(factors, v.load(v.at(input, place), _SIXTEEN))
        if format == Q6_K:
            offsets = b.fmul(factors, v.load(v.at(input, layouts.LONG_OFFSETS), _SIXTEEN))
        else:
            offsets = b.shuffle_vector(_SIXTEEN(-0.0), scales, ir.VectorType(I32, 16)([*range(8), *range(24, 32)]))
        result = offsets if v.lanes == 16 else b.fadd(v.pick(offsets, range(8)), v.pick(offsets, range(8, 16)))
        for at, own in zip(range(0, format.block, size), levels, strict=True):
            products = b.sitofp(multiply_fours(v, v.ints(None), own, v.load(v.at(input, at), own.type)), v.floats)
            lanes = ((at + 4 * lane) // scaled for lane in range(v.lanes))
            result = v.multiply_add(products, v.pick(scales, lanes), result)
        b.store(b.fadd(b.load(total), result), total)


def _factors(v: Vectors, format: Format, block: Value) -> Value:
    """Q6_K's 16 scales, or another's eight and then its eight minimums."""
    b, wide = v.b, Vectors(v.b, 16)
    if format == Q6_K:
        own = b.sext(v.load(v.at(block, 192), wide.vector(I8)), wide.ints)
        return b.fmul(b.sitofp(own, _SIXTEEN), wide.splat(v.half(v.at(block, 208))))

    def field(words: list[int], shifts: list[int], masks: list[int]) -> Value:
        chosen = v.pick(v.load(block, ir.VectorType(I32, 4)), (word for word in words for _ in range(4)))
        moved = b.lshr(chosen, wide.ints([shift + 8 * byte for shift in shifts for byte in range(4)]))
        return b.and_(moved, wide.ints([mask for mask in masks for _ in range(4)]))

    own = b.or_(field([1, 3, 2, 3], [0, 0, 0, 4], [63, 15, 63, 15]), field([1, 1, 2, 2], [2] * 4, [0, 48, 0, 48]))
    first = wide.vector(ir.IntType(1))([lane < 8 for lane in range(16)])
    return b.fmul(b.sitofp(own, _SIXTEEN), b.select(first, *(wide.splat(v.half(v.at(block, at))) for at in (0, 2))))
