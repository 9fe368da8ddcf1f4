"""Integer arithmetic for block formats, on activations that `rounding` has made 8-bit.

Levels are multiplied as they are stored. What that adds for their centre and minimum needs only the activations' sums,
which are worked out once, when they are rounded. x86 multiplies unsigned bytes by signed ones, so a level's sign moves
to the activation. ARM's `sdot` takes two signed bytes.
"""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from potluck.backends.cpu.codegen.decoders.base import Decoder, Part
from potluck.backends.cpu.codegen.vectors import I16, I32, Value, Vectors
from potluck.backends.cpu.target import BLOCK, LANES, WIDE_LANES, has_feature

Levels = tuple[Value, Value | None]  # and the signs that the activations must take
Operands = tuple[Value, Value]  # levels and activations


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
    return multiply_words(v, words, words.type(1))


def multiply_words(v: Vectors, a: Value, b: Value) -> Value:
    """In each lane, the sum of the products of its two 16-bit numbers."""
    if has_feature("dotprod"):
        products = v.b.mul(*(v.b.sext(words, ir.VectorType(I32, 2 * v.lanes)) for words in (a, b)))
        return v.b.add(*(v.pick(products, range(first, 2 * v.lanes, 2)) for first in range(2)))
    name = "avx2.pmadd.wd" if v.lanes == LANES else "avx512.pmaddw.d.512"
    return v.call(f"llvm.x86.{name}", v.ints, a, b)


def with_signs(v: Vectors, values: Value, signs: Value) -> Value:
    """Negate the bytes whose `signs` are negative. Where those are zero, the result does not matter."""
    if v.lanes == LANES:
        return v.call("llvm.x86.avx2.psign.b", values.type, values, signs)
    return v.b.select(v.b.icmp_signed("<", signs, signs.type(0)), v.b.sub(values.type(0), values), values)


def span_levels(decoder: Decoder, parts: Sequence[Part]) -> list[Levels]:
    """Each half of the parts, as this processor multiplies them."""
    if decoder.lowest < 0 and not has_feature("dotprod"):
        return [decoder.magnitudes(parts, half) for half in range(2)]
    return [(decoder.levels(parts, half), None) for half in range(2)]


def span_operands(v: Vectors, halves: list[Levels], inputs: Value) -> list[Operands]:
    """Each half's levels, with its activations from the span at an address."""
    operands = []
    for half, (levels, signs) in enumerate(halves):
        values = v.load(v.at(inputs, half, 4 * v.lanes), levels.type)
        operands.append((levels, values if signs is None else with_signs(v, values, signs)))
    return operands


def group_products(v: Vectors, decoder: Decoder, operands: list[Operands]) -> list[Value]:
    """A vector for each group of a part. Each part of the span has four 32-bit sums in it."""

    def total(pairs: list[Operands]) -> Value:
        if has_dot_product() or not fits_16_bits(max(decoder.highest, -decoder.lowest), 2 * len(pairs)):
            return reduce(lambda total, pair: multiply_fours(v, total, *pair), pairs, v.ints(None))
        return add_pairs(v, reduce(v.b.add, (multiply_pairs(v, *pair) for pair in pairs)))

    return [total(operands)] if decoder.group == BLOCK else [total([pair]) for pair in operands]


def add_span(v: Vectors, decoder: Decoder, parts: list[Part], inputs: list[Value], sums: list[Value]) -> None:
    """sums[token] += a span of a row's short blocks times a token's."""
    b, halves, groups = v.b, span_levels(decoder, parts), range(BLOCK // decoder.group)
    scales = [_spread(v, [decoder.scale(part, group) for part in parts]) for group in groups]
    minimums = [_spread(v, [decoder.minimum(part, group) for part in parts]) for group in groups if decoder.has_minimum]
    for total, input in zip(sums, inputs, strict=True):
        factor, *negated = (v.load(v.at(input, vector, 4 * v.lanes)) for vector in range(2, 5))
        negated = [b.fadd(*negated)] if decoder.group == BLOCK else negated
        for group, products in enumerate(group_products(v, decoder, span_operands(v, halves, input))):
            offset = b.fmul(negated[group], v.floats(float(decoder.centre))) if decoder.centre else v.floats(-0.0)
            v.accumulate(total, v.multiply_add(b.sitofp(products, v.floats), factor, offset), scales[group])
            if decoder.has_minimum:
                v.accumulate(total, negated[group], minimums[group])


def _spread(v: Vectors, numbers: list[Value]) -> Value:
    """Each of them in four lanes."""
    result = v.splat(numbers[0])
    for index, number in enumerate(numbers[1:], 1):
        own = v.vector(ir.IntType(1))([lane // 4 == index for lane in range(v.lanes)])
        result = v.b.select(own, v.splat(number), result)
    return result
