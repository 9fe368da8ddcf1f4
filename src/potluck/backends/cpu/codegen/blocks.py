"""Unpacking 32 columns of a row of weights, in any of the fused formats. `potluck.formats` gives the layouts."""

from collections.abc import Sequence
from functools import cached_property

from llvmlite import ir

from potluck.backends.cpu.codegen.vectors import FLOAT, I8, I16, I32, I64, INTS, Value, Vectors
from potluck.backends.cpu.target import BLOCK
from potluck.formats import BF16, F16, F32, FP8, MXFP4, NF4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, TABLES, Format

BYTES = ir.VectorType(I8, BLOCK)
CENTRES = {Q4_0: 8, Q4_K: 8, Q5_0: 16, Q5_K: 16, Q6_K: 32}  # the middle of the levels, which are stored unsigned
WITH_MINIMUM = (Q4_K, Q5_K)


def levels_of(v: Vectors, format: Format, address: Value, parts: Sequence[Value]) -> Value:
    """The stored values of some of the eight parts of a K-quant's block, as bytes."""
    b, kind = v.b, ir.VectorType(I32, 8 * len(parts))

    def field(places: list[Value], shifts: list[Value], mask: int) -> Value:
        by = [v.pick(b.insert_element(INTS(None), b.trunc(shift, I32), I32(0)), [0] * 8) for shift in shifts]
        return b.and_(b.lshr(v.join([v.load(place, INTS) for place in places]), v.join(by)), kind(mask * 0x01010101))

    def bits(first: int, count: int, times: int) -> list[Value]:
        return [b.mul(b.and_(b.lshr(part, I64(first)), I64((1 << count) - 1)), I64(times)) for part in parts]

    if format == Q6_K:
        places = [v.at(v.at(address, half), odd) for half, odd in zip(bits(2, 1, 64), bits(0, 1, 32), strict=True)]
        low = field(places, bits(1, 1, 4), 15)
        high = field([v.at(v.at(address, 128), half) for half in bits(2, 1, 32)], bits(0, 2, 2), 3)
    else:
        start = v.at(address, format.block_bytes - 128)
        low = field([v.at(start, pair) for pair in bits(1, 2, 32)], bits(0, 1, 4), 15)
        high = field([v.at(address, 16)] * len(parts), list(parts), 1) if format == Q5_K else kind(0)
    return b.bitcast(b.or_(low, b.shl(high, kind(4))), ir.VectorType(I8, BLOCK * len(parts)))


class Block:
    """The BLOCK weights from column `first` of the row at an address. LLVM merges repeated loads."""

    def __init__(self, v: Vectors, format: Format, row: Value, first: Value) -> None:
        self._v, self._format = v, format
        size = max(BLOCK, format.block)
        self.address = v.at(row, v.b.udiv(first, I64(size)), format.size_bytes(size))
        self._part = v.b.udiv(v.b.urem(first, I64(size)), I64(BLOCK))

    def weights(self, lane: int) -> Value:
        """A vector of dequantised weights, from `lane` on, as float32."""
        v, format = self._v, self._format
        if format == F32:
            return v.load(v.at(self.address, lane, 4))
        if format in (F16, BF16):
            bits = v.load(v.at(self.address, lane, 2), v.vector(I16))
            if format == F16:
                return v.from_half(bits)
            return v.b.bitcast(v.b.shl(v.b.zext(bits, v.ints), v.ints(16)), v.floats)
        values = v.b.fmul(self.unscaled(lane), v.splat(self.scale(lane)))
        return v.b.fsub(values, v.splat(self.minimum())) if format in WITH_MINIMUM else values

    def unscaled(self, lane: int) -> Value:
        v, b, format, narrow = self._v, self._v.b, self._format, self._v.vector(I8)
        if format == Q8_0:
            return b.sitofp(b.sext(v.load(v.at(self.address, 2 + lane), narrow), v.ints), v.floats)
        if format == FP8:  # its bits, moved into a float16, are 256 times too small
            words = v.vector(I16)
            bits = b.shl(b.sext(v.load(v.at(self.address, 4 + lane), narrow), words), words(7))
            return b.fmul(v.from_half(b.and_(bits, words(~0x4000))), v.floats(256.0))
        body = v.at(self.address, format.block_bytes - 16)
        if format in (Q4_0, MXFP4):
            both = b.zext(v.load(v.at(body, lane % 16), narrow), v.ints)
            levels = b.and_(both, v.ints(15)) if lane < 16 else b.lshr(both, v.ints(4))
        elif format in TABLES:
            words = v.load(v.at(body, lane // 2), ir.VectorType(I32, v.lanes // 8))
            swap = 1 if format == NF4 else 0  # NF4 has the high nibble first
            shifts = v.ints([4 * (index % 8 ^ swap) for index in range(v.lanes)])
            levels = b.and_(b.lshr(v.pick(words, (index // 8 for index in range(v.lanes))), shifts), v.ints(15))
        else:
            levels = b.zext(v.pick(self.levels, range(lane, lane + v.lanes)), v.ints)
        if format in TABLES:
            return v.look_up(TABLES[format], levels)
        return b.sitofp(levels if format in WITH_MINIMUM else b.sub(levels, v.ints(CENTRES[format])), v.floats)

    @cached_property
    def levels(self) -> Value:
        """The stored values as bytes, for a format that has a centre."""
        v, b, format = self._v, self._v.b, self._format
        if format.block > BLOCK:
            return levels_of(v, format, self.address, [self._part])
        packed = v.load(v.at(self.address, format.block_bytes - 16), ir.VectorType(I32, 4))
        both = b.lshr(v.pick(packed, [0, 1, 2, 3] * 2), INTS([0] * 4 + [4] * 4))
        low = b.bitcast(b.and_(both, INTS(0x0F0F0F0F)), BYTES)
        if format != Q5_0:
            return low
        fifths = b.bitcast(v.load(v.at(self.address, 2), I32), ir.VectorType(ir.IntType(1), BLOCK))
        return b.or_(low, b.select(fifths, BYTES(16), BYTES(0)))

    def scale(self, lane: int = 0) -> Value:
        v, b, format = self._v, self._v.b, self._format
        if format in (NF4, FP8):
            return v.load(self.address, FLOAT)
        if format in TABLES:  # a power of two, of which the least is subnormal
            exponent = b.shl(self._byte(0), I32(23))
            return b.bitcast(b.select(b.icmp_unsigned("==", exponent, I32(0)), I32(1 << 22), exponent), FLOAT)
        if format == Q6_K:
            own = v.load(v.at(v.at(self.address, 192 + lane // 16), self._part, 2), I8)
            return b.fmul(v.half(v.at(self.address, 208)), b.sitofp(own, FLOAT))
        return b.fmul(v.half(self.address), self._six_bits(0)) if format in WITH_MINIMUM else v.half(self.address)

    def minimum(self) -> Value:
        """What is taken off each scaled value."""
        return self._v.b.fmul(self._v.half(self._v.at(self.address, 2)), self._six_bits(1))

    def _six_bits(self, which: int) -> Value:
        """The 6-bit scale (0) or minimum (1). Parts 0-3 have a byte each; 4-7, a nibble and those bytes' top bits."""
        b, place = self._v.b, self._v.b.and_(self._part, I64(3))
        whole = self._byte(self._v.at(place, 4 + 4 * which))
        shared = self._byte(self._v.at(place, 12))
        split = b.or_(b.and_(b.lshr(shared, I32(4 * which)), I32(15)), b.shl(b.lshr(whole, I32(6)), I32(4)))
        return b.sitofp(b.select(b.icmp_unsigned("<", self._part, I64(4)), b.and_(whole, I32(63)), split), FLOAT)

    def _byte(self, place: Value | int) -> Value:
        return self._v.b.zext(self._v.load(self._v.at(self.address, place), I8), I32)
