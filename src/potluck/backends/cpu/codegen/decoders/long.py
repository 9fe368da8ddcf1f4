"""Decoders for blocks of 256 weights, whose scales are unpacked together. `potluck.formats` gives the layouts."""

from collections.abc import Callable, Sequence
from functools import cache

from llvmlite import ir

from potluck import formats
from potluck.backends.cpu.codegen.decoders.base import Decoder, Part
from potluck.backends.cpu.codegen.vectors import I8, I32, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF, LONG
from potluck.formats import IQ4_LEVELS, Format


class LongDecoder(Decoder):
    """The parts given to `levels` are neighbours in one block."""

    def __init__(self, v: Vectors) -> None:
        super().__init__(v)
        self.wide = Vectors(v.b, LONG // self.group)  # a lane for each group
        self._once: Callable[..., Value] = cache(lambda read, block: read(block))

    def scales(self, block: Value) -> Value:
        """A float32 for each group."""
        raise NotImplementedError

    def minimums(self, block: Value) -> Value:
        raise NotImplementedError

    def scale(self, part: Part, half: int) -> Value:
        return self._own(self._once(self.scales, part.block), part, half)

    def minimum(self, part: Part, half: int) -> Value:
        return self._own(self._once(self.minimums, part.block), part, half)

    def _own(self, values: Value, part: Part, half: int) -> Value:
        first = self.v.at(self.v.integer(half * HALF // self.group), part.index, BLOCK // self.group)
        return self.b.extract_element(values, first)

    def times_factor(self, whole: Value, block: Value, place: int) -> Value:
        """An integer for each group, times the float16 at a place in the block."""
        factor = self.wide.splat(self.v.half(self.v.at(block, place)))
        return self.b.fmul(self.b.sitofp(whole, self.wide.floats), factor)

    def small_numbers(self, block: Value, start: int, bits: int, first_bits: Sequence[int]) -> Value:
        """For each group, the `bits` that start so many bits after byte `start`. None may cross a 32-bit word."""
        v, wide = self.v, self.wide
        count = 1 << (max(first_bits) // 32).bit_length()
        words = v.pick(v.load(v.at(block, start), ir.VectorType(I32, count)), (bit // 32 for bit in first_bits))
        return self.b.and_(self.b.lshr(words, wide.ints([bit % 32 for bit in first_bits])), wide.ints((1 << bits) - 1))

    def bytes_at(self, block: Value, start: int, count: int) -> Value:
        return self.v.load(self.v.at(block, start), ir.VectorType(I8, count))

    def two_bits(self, parts: Sequence[Part], half: int, start: int, to: int = 0) -> Value:
        """Four parts share 32 bytes."""
        packed = self.load(parts, start + HALF * half, lambda part: self.bits_of(part, 2, 1, 32))
        return self.field(packed, [self.bits_of(part, 0, 2, 2) for part in parts], 2, to)

    def one_bit(self, parts: Sequence[Part], half: int, start: int, to: int) -> Value:
        """All eight parts share 32 bytes."""
        return self.field(self.load(parts, start + HALF * half), [part.index for part in parts], 1, to)


class Q2K(LongDecoder):
    highest, group, has_minimum = 3, HALF, True

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.two_bits(parts, half, 16)

    def scales(self, block: Value) -> Value:
        both = self.b.zext(self.bytes_at(block, 0, 16), self.wide.ints)
        return self.times_factor(self.b.and_(both, self.wide.ints(15)), block, 80)

    def minimums(self, block: Value) -> Value:
        both = self.b.zext(self.bytes_at(block, 0, 16), self.wide.ints)
        return self.times_factor(self.b.lshr(both, self.wide.ints(4)), block, 82)


class Q3K(LongDecoder):
    highest, centre, group = 7, 4, HALF

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.b.or_(self.two_bits(parts, half, 32), self.one_bit(parts, half, 0, to=2))

    def scales(self, block: Value) -> Value:
        v, b = self.v, self.b
        low = self.field(v.pick(self.bytes_at(block, 96, 8), [*range(8)] * 2), [0, 4], 4)
        high = self.field(v.pick(self.bytes_at(block, 104, 4), [*range(4)] * 4), [0, 2, 4, 6], 2, to=4)
        return self.times_factor(b.sext(b.sub(b.or_(low, high), low.type(32)), self.wide.ints), block, 108)


class Q4K(LongDecoder):
    has_minimum, body = True, 16

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        packed = self.load(parts, self.body + HALF * half, lambda part: self.bits_of(part, 1, 2, 32))
        return self.field(packed, [self.bits_of(part, 0, 1, 4) for part in parts], 4)

    def scales(self, block: Value) -> Value:
        return self.times_factor(self._six_bits(block, 0), block, 0)

    def minimums(self, block: Value) -> Value:
        return self.times_factor(self._six_bits(block, 1), block, 2)

    def _six_bits(self, block: Value, which: int) -> Value:
        """The scales (0) or minimums (1). Parts 0-3 have a byte each; 4-7, a nibble and those bytes' top bits."""
        v, b, kind = self.v, self.b, ir.VectorType(I32, 4)
        words = v.load(block, kind)
        low = b.and_(b.lshr(v.pick(words, [1, 3, 2, 3]), kind([0, 0, 0, 4])), kind([0x3F3F3F3F, 0x0F0F0F0F] * 2))
        high = b.and_(b.lshr(v.pick(words, [1, 1, 2, 2]), kind(2)), kind([0, 0x30303030] * 2))
        return b.zext(v.pick(v.as_bytes(b.or_(low, high)), range(8 * which, 8 * which + 8)), self.wide.ints)


class Q5K(Q4K):
    highest, body = 31, 48

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.b.or_(super().levels(parts, half), self.one_bit(parts, half, 16, to=4))


class Q6K(LongDecoder):
    highest, centre, group = 63, 32, HALF

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        def place(part: Part) -> Value:
            return self.v.at(self.v.integer(self.bits_of(part, 2, 1, 64)), self.bits_of(part, 0, 1, 32))

        low = self.field(self.load(parts, HALF * half, place), [self.bits_of(part, 1, 1, 4) for part in parts], 4)
        return self.b.or_(low, self.two_bits(parts, half, 128, to=4))

    def scales(self, block: Value) -> Value:
        return self.times_factor(self.b.sext(self.bytes_at(block, 192, 16), self.wide.ints), block, 208)


class Iq4Xs(LongDecoder):
    lowest, highest = min(IQ4_LEVELS), max(IQ4_LEVELS)

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        packed = self.bytes_at(self.v.at(parts[0].block, parts[0].index, HALF), 8, HALF * len(parts))
        return self.v.look_up_bytes(IQ4_LEVELS, self.nibbles(packed, half))

    def scales(self, block: Value) -> Value:
        b, ints = self.b, self.wide.ints
        low, high = self.small_numbers(block, 4, 4, range(0, 32, 4)), self.small_numbers(block, 0, 2, range(16, 32, 2))
        return self.times_factor(b.sub(b.or_(low, b.shl(high, ints(4))), ints(32)), block, 0)


DECODERS: dict[Format, type[Decoder]] = {
    formats.Q2_K: Q2K,
    formats.Q3_K: Q3K,
    formats.Q4_K: Q4K,
    formats.Q5_K: Q5K,
    formats.Q6_K: Q6K,
    formats.IQ4_XS: Iq4Xs,
}
