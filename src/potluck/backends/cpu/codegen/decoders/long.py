"""Decoders for blocks of 256 weights, whose scales are unpacked together. `potluck.formats` gives the layouts."""

from collections.abc import Callable, Sequence
from functools import cache

from llvmlite import ir

from potluck import formats
from potluck.backends.cpu.codegen.decoders.base import Decoder, Part
from potluck.backends.cpu.codegen.vectors import I8, I32, INTS, WORDS, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF, LONG
from potluck.formats import IQ4_LEVELS, Format


class LongDecoder(Decoder):
    """A scale is a small integer times the block's factor, and so is a minimum. `levels` takes neighbouring parts."""

    factors_at = 0  # the place of the scales' float16 factor, which the minimums' follows
    weaves = False  # whether it has `woven_levels`
    staged_bytes = 0  # what `stage` writes
    staged: Value = None  # where, if the kernel has called it for the block

    def __init__(self, v: Vectors) -> None:
        super().__init__(v)
        self.wide = Vectors(v.b, LONG // self.group)  # a lane for each group
        self._once: Callable[..., Value] = cache(lambda read, block: read(block))

    def whole_scales(self, block: Value) -> Value:
        """A signed integer for each group: of 32 bits for a part, or of 16 for half of one."""
        raise NotImplementedError

    def whole_minimums(self, block: Value) -> Value:
        raise NotImplementedError

    def woven_levels(self, block: Value) -> list[list[Value]]:
        """For parts 0 and 4, then 1 and 5, and so on: `Vectors.weave` of their two halves' levels."""
        raise NotImplementedError

    def stage(self, block: Value, target: Value) -> None:
        """Unpack into memory what must be read from there. A kernel may do so a block ahead, to hide the wait."""

    def factor(self, block: Value) -> Value:
        return self.v.half(self.v.at(block, self.factors_at))

    def minimum_factor(self, block: Value) -> Value:
        return self.v.half(self.v.at(block, self.factors_at + 2))

    def scale(self, part: Part, half: int) -> Value:
        return self._own(self._once(self._scales, part.block), part, half)

    def minimum(self, part: Part, half: int) -> Value:
        return self._own(self._once(self._minimums, part.block), part, half)

    def _scales(self, block: Value) -> Value:
        whole = self.b.sitofp(self.whole_scales(block), self.wide.floats)
        return self.b.fmul(whole, self.wide.splat(self.factor(block)))

    def _minimums(self, block: Value) -> Value:
        whole = self.b.sitofp(self.whole_minimums(block), self.wide.floats)
        return self.b.fmul(whole, self.wide.splat(self.minimum_factor(block)))

    def _own(self, values: Value, part: Part, half: int) -> Value:
        first = self.v.at(self.v.integer(half * HALF // self.group), part.index, BLOCK // self.group)
        return self.b.extract_element(values, first)

    def small_numbers(self, address: Value, bits: int) -> Value:
        """Eight numbers of so many bits, from the 32-bit word at an address."""
        word = self.wide.splat(self.v.load(address, I32))
        return self.b.and_(self.b.lshr(word, INTS([*range(0, 8 * bits, bits)])), INTS((1 << bits) - 1))

    def bytes_at(self, block: Value, start: int, count: int) -> Value:
        return self.v.load(self.v.at(block, start), ir.VectorType(I8, count))

    def two_bits(self, parts: Sequence[Part], half: int, start: int, to: int = 0) -> Value:
        """Four parts share 32 bytes."""
        packed = self.load(parts, start + HALF * half, lambda part: self.bits_of(part, 2, 1, 32))
        return self.field(packed, [self.bits_of(part, 0, 2, 2) for part in parts], 2, to)

    def woven(self, block: Value, start: int, step: int) -> list[Value]:
        """The woven halves of 32 bytes for part 0, and of those `step` further on for part 4."""
        parts = [Part(block), Part(self.v.at(block, step))]
        return [self.v.settled(one) for one in self.v.weave(*(self.load(parts, start + at) for at in (0, HALF)))]

    def one_bit(self, parts: Sequence[Part], half: int, start: int, to: int) -> Value:
        """All eight parts share 32 bytes."""
        return self.field(self.load(parts, start + HALF * half), [part.index for part in parts], 1, to)


class Q2K(LongDecoder):
    highest, group, has_minimum, factors_at = 3, HALF, True, 80
    weaves = True

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.two_bits(parts, half, 16)

    def woven_levels(self, block: Value) -> list[list[Value]]:
        sides = self.woven(block, 16, 32)
        return [[self.field(packed, [shift], 2) for packed in sides] for shift in range(0, 8, 2)]

    def whole_scales(self, block: Value) -> Value:
        return self.b.and_(self._once(self._both, block), WORDS(15))

    def whole_minimums(self, block: Value) -> Value:
        return self.b.lshr(self._once(self._both, block), WORDS(4))

    def _both(self, block: Value) -> Value:
        return self.v.settled(self.b.zext(self.bytes_at(block, 0, 16), WORDS))


class Q3K(LongDecoder):
    highest, centre, group, factors_at = 7, 4, HALF, 108
    weaves = True

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.b.or_(self.two_bits(parts, half, 32), self.one_bit(parts, half, 0, to=2))

    def woven_levels(self, block: Value) -> list[list[Value]]:
        """Two parts at a time get their third bits, from a table, and are then split as nibbles."""
        v, b = self.v, self.b
        pairs: list[list[Value]] = [[], []]
        for low, high in zip(self.woven(block, 32, 32), self.woven(block, 0, 0), strict=True):
            high = self.field(high, [0, 4], 4)
            for first, own in enumerate(pairs):
                table = [(bits >> first & 1) << 2 | (bits >> first + 2 & 1) << 6 for bits in range(16)]
                lows = b.and_(b.lshr(b.bitcast(low, INTS), INTS(2 * first)), INTS(0x33333333))
                own.append(v.settled(b.or_(v.as_bytes(lows), v.look_up_bytes(table, high))))
        return [[self.nibbles(packed, half) for packed in own] for half in range(2) for own in pairs]

    def whole_scales(self, block: Value) -> Value:
        v, b = self.v, self.b
        low = self.field(v.pick(self.bytes_at(block, 96, 8), [*range(8)] * 2), [0, 4], 4)
        high = self.field(v.pick(self.bytes_at(block, 104, 4), [*range(4)] * 4), [0, 2, 4, 6], 2, to=4)
        return b.sub(b.zext(b.or_(low, high), WORDS), WORDS(32))


class Q4K(LongDecoder):
    has_minimum, body = True, 16

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        packed = self.load(parts, self.body + HALF * half, lambda part: self.bits_of(part, 1, 2, 32))
        return self.field(packed, [self.bits_of(part, 0, 1, 4) for part in parts], 4)

    def whole_scales(self, block: Value) -> Value:
        return self._six_bits(block, 0)

    def whole_minimums(self, block: Value) -> Value:
        return self._six_bits(block, 1)

    def _six_bits(self, block: Value, which: int) -> Value:
        """The scales (0) or minimums (1). Parts 0-3 have a byte each; 4-7, a nibble and those bytes' top bits."""
        v, b = self.wide, self.b
        whole = v.splat(v.load(v.at(block, 4 + 4 * which), I32))
        shared = v.splat(v.load(v.at(block, 12), I32))
        places = INTS([0, 8, 16, 24] * 2)
        own = b.and_(b.lshr(whole, b.add(places, INTS([0] * 4 + [2] * 4))), INTS([63] * 4 + [48] * 4))
        return b.or_(own, b.and_(b.lshr(shared, b.add(places, INTS(4 * which))), INTS([0] * 4 + [15] * 4)))


class Q5K(Q4K):
    highest, body = 31, 48

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        return self.b.or_(super().levels(parts, half), self.one_bit(parts, half, 16, to=4))


class Q6K(LongDecoder):
    highest, centre, group, factors_at = 63, 32, HALF, 208

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        def place(part: Part) -> Value:
            return self.v.at(self.v.integer(self.bits_of(part, 2, 1, 64)), self.bits_of(part, 0, 1, 32))

        low = self.field(self.load(parts, HALF * half, place), [self.bits_of(part, 1, 1, 4) for part in parts], 4)
        return self.b.or_(low, self.two_bits(parts, half, 128, to=4))

    def whole_scales(self, block: Value) -> Value:
        return self.b.sext(self.bytes_at(block, 192, 16), WORDS)


class Iq4Xs(LongDecoder):
    lowest, highest = min(IQ4_LEVELS), max(IQ4_LEVELS)

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        packed = self.bytes_at(self.v.at(parts[0].block, parts[0].index, HALF), 8, HALF * len(parts))
        return self.v.look_up_bytes(IQ4_LEVELS, self.nibbles(packed, half))

    def whole_scales(self, block: Value) -> Value:
        low, high = self.small_numbers(self.v.at(block, 4), 4), self.small_numbers(self.v.at(block, 2), 2)
        return self.b.sub(self.b.or_(low, self.b.shl(high, INTS(4))), INTS(32))


DECODERS: dict[Format, type[Decoder]] = {
    formats.Q2_K: Q2K,
    formats.Q3_K: Q3K,
    formats.Q4_K: Q4K,
    formats.Q5_K: Q5K,
    formats.Q6_K: Q6K,
    formats.IQ4_XS: Iq4Xs,
}
