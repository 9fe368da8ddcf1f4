"""Integer arithmetic for block formats, on activations that `rounding` has made 8-bit.

Levels are multiplied as they are stored. What that adds for their centre and minimum needs only the activations' sums,
which are worked out once, when they are rounded. x86 multiplies unsigned bytes by signed ones, so a level's sign moves
to the activation. ARM's `sdot` takes two signed bytes.
"""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen.decoders.base import Decoder, Part
from potluck.backends.cpu.codegen.decoders.long import LongDecoder
from potluck.backends.cpu.codegen.vectors import I16, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF, LANES, LONG, SPAN_BLOCKS, WIDE_LANES, has_feature

_Levels = tuple[Value, Value | None]  # and the signs that the activations must take


def has_dot_product() -> bool:
    """Whether `multiply_fours` is one instruction: x86's VNNI or ARM's `sdot`."""
    return has_feature("dotprod") or has_feature("avx512vnni" if WIDE_LANES == 16 else "avxvnni")


def fits_16_bits(level: int, products: int) -> bool:
    """Whether a sum of so many products of such a level with activations does."""
    return level * 127 * products < 1 << 15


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


def with_signs(v: Vectors, values: Value, signs: Value) -> Value:
    """Negate the bytes whose `signs` are negative. Where those are zero, the result does not matter."""
    if v.lanes == LANES:
        return v.call("llvm.x86.avx2.psign.b", values.type, values, signs)
    return v.b.select(v.b.icmp_signed("<", signs, signs.type(0)), v.b.sub(values.type(0), values), values)


def _levels(decoder: Decoder, parts: Sequence[Part]) -> list[_Levels]:
    if decoder.lowest < 0 and not has_feature("dotprod"):
        return [decoder.magnitudes(parts, half) for half in range(2)]
    return [(decoder.levels(parts, half), None) for half in range(2)]


def _products(v: Vectors, decoder: Decoder, halves: list[_Levels], inputs: Value) -> list[Value]:
    """A span's levels times its activations, as float32: a vector for each of a part's groups, with 4 lanes a part."""
    operands = []
    for half, (levels, signs) in enumerate(halves):
        values = v.load(v.at(inputs, half, 4 * v.lanes), levels.type)
        operands.append((levels, values if signs is None else with_signs(v, values, signs)))

    def total(pairs: list[tuple[Value, Value]]) -> Value:
        if has_dot_product() or not fits_16_bits(max(decoder.highest, -decoder.lowest), 2 * len(pairs)):
            return reduce(lambda total, pair: multiply_fours(v, total, *pair), pairs, v.ints(None))
        return add_pairs(v, reduce(v.b.add, (multiply_pairs(v, *pair) for pair in pairs)))

    groups = [operands] if decoder.group == BLOCK else [operands[:1], operands[1:]]
    return [v.b.sitofp(total(pairs), v.floats) for pairs in groups]


def add_span(v: Vectors, decoder: Decoder, parts: list[Part], inputs: list[Value], sums: list[Value]) -> None:
    """sums[token] += a span of a row's short blocks times a token's."""
    b, halves, groups = v.b, _levels(decoder, parts), range(BLOCK // decoder.group)
    scales = [_spread(v, [decoder.scale(part, group) for part in parts]) for group in groups]
    minimums = [_spread(v, [decoder.minimum(part, group) for part in parts]) for group in groups if decoder.has_minimum]
    for total, input in zip(sums, inputs, strict=True):
        factor, *negated = (v.load(v.at(input, vector, 4 * v.lanes)) for vector in range(2, 5))
        negated = [b.fadd(*negated)] if decoder.group == BLOCK else negated
        for group, products in enumerate(_products(v, decoder, halves, input)):
            offset = b.fmul(negated[group], v.floats(float(decoder.centre))) if decoder.centre else v.floats(-0.0)
            v.accumulate(total, v.multiply_add(products, factor, offset), scales[group])
            if decoder.has_minimum:
                v.accumulate(total, negated[group], minimums[group])


def _spread(v: Vectors, numbers: list[Value]) -> Value:
    """Each of them in four lanes."""
    result = v.splat(numbers[0])
    for index, number in enumerate(numbers[1:], 1):
        own = v.vector(ir.IntType(1))([lane // 4 == index for lane in range(v.lanes)])
        result = v.b.select(own, v.splat(number), result)
    return result


def add_long_block(v: Vectors, decoder: LongDecoder, block: Value, inputs: list[Value], sums: list[Value]) -> None:
    """sums[token] += a long block times a token's inputs."""
    b, wide, groups = v.b, decoder.wide, BLOCK // decoder.group
    places = layouts.LONG_GROUPS[decoder.group]
    factors = decoder.scales(block)
    scales = [b.fmul(factors, wide.load(v.at(input, places[0]))) for input in inputs]
    offsets = b.fmul(factors, wide.floats(float(decoder.centre))) if decoder.centre else wide.floats(-0.0)
    offsets = b.fadd(offsets, decoder.minimums(block)) if decoder.has_minimum else offsets
    results = [v.floats(-0.0)] * len(inputs)
    if decoder.centre or decoder.has_minimum:
        results = [_folded(v, b.fmul(offsets, wide.load(v.at(input, places[1])))) for input in inputs]
    for first in range(0, LONG // BLOCK, SPAN_BLOCKS):
        halves = _levels(decoder, [Part(block, first + index) for index in range(SPAN_BLOCKS)])
        for token, input in enumerate(inputs):
            for group, products in enumerate(_products(v, decoder, halves, v.at(input, first, 2 * HALF))):
                own = v.pick(scales[token], ((first + lane // 4) * groups + group for lane in range(v.lanes)))
                results[token] = v.multiply_add(products, own, results[token])
    for total, result in zip(sums, results, strict=True):
        b.store(b.fadd(b.load(total), result), total)


def _folded(v: Vectors, values: Value) -> Value:
    """A vector of the kernel's width with the same sum."""
    count = values.type.count
    if count < v.lanes:
        return v.join([values, values.type(0.0)])
    return reduce(v.b.fadd, (v.pick(values, range(first, first + v.lanes)) for first in range(0, count, v.lanes)))
