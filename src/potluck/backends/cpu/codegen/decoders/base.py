"""What a decoder tells the kernels about a block format, and its tools for reading bit fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from potluck.backends.cpu.codegen.vectors import I8, I32, I64, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF
from potluck.formats import Format

Index = int | Value


@dataclass(frozen=True)
class Part:
    """BLOCK consecutive weights: the address of the format's block, and their number in it."""

    block: Value
    index: Index = 0


def part_at(v: Vectors, format: Format, row: Value, number: Value) -> Part:
    """Counted from the start of the row at an address."""
    count = format.block // BLOCK
    if count == 1:
        return Part(v.at(row, number, format.block_bytes))
    return Part(v.at(row, v.b.udiv(number, I64(count)), format.block_bytes), v.b.urem(number, I64(count)))


class Decoder:
    """Emits the code that reads a format, in which a weight is `scale * (level - centre) - minimum`.

    A level is a byte from `lowest` to `highest`, which lie within -128 and 127. A format whose weights are not whole
    multiples of a scale has `unscaled` in place of `levels`, and no integer kernels.
    """

    lowest, highest, centre = 0, 15, 0
    group = BLOCK  # the weights that share a scale and a minimum: a part, or HALF of one
    has_minimum = False

    def __init__(self, v: Vectors) -> None:
        self.v, self.b = v, v.b

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        """The first (0) or second (1) HALF of the levels of each part, end to end."""
        raise NotImplementedError

    def scale(self, part: Part, half: int) -> Value:
        """A float32. Unless a decoder says otherwise, it is a float16 at the start of the block."""
        return self.v.half(part.block)

    def minimum(self, part: Part, half: int) -> Value:
        raise NotImplementedError

    def magnitudes(self, parts: Sequence[Part], half: int) -> tuple[Value, Value]:
        """Signed levels as unsigned bytes, and bytes that have their signs."""
        levels = self.levels(parts, half)
        return self.v.call(f"llvm.abs.v{levels.type.count}i8", levels.type, levels, ir.IntType(1)(0)), levels

    def unscaled(self, part: Part, lane: int) -> Value:
        """A vector of `level - centre` as float32, from weight `lane` of a part on."""
        v, first = self.v, lane % HALF
        levels = v.pick(self.levels([part], lane // HALF), range(first, first + v.lanes))
        whole = (self.b.sext if self.lowest < 0 else self.b.zext)(levels, v.ints)
        return self.b.sitofp(self.b.sub(whole, v.ints(self.centre)), v.floats)

    def bits_of(self, part: Part, first: int, count: int, times: int) -> Index:
        """`count` bits of a part's number, from bit `first` up, times a constant."""
        if isinstance(part.index, int):
            return (part.index >> first) % (1 << count) * times
        return self.b.mul(self.b.and_(self.b.lshr(part.index, I64(first)), I64((1 << count) - 1)), I64(times))

    def load(self, parts: Sequence[Part], start: int, place: Callable[[Part], Index] = lambda _: 0) -> Value:
        """HALF bytes for each part, from `start + place(part)` in its block."""
        addresses = [self.v.at(self.v.at(part.block, start), place(part)) for part in parts]
        return self.v.as_bytes(self.v.join([self.v.load(address, ir.VectorType(I32, 4)) for address in addresses]))

    def field(self, packed: Value, shifts: Sequence[Index], bits: int, to: int = 0) -> Value:
        """The `bits` from bit `shift` up of each byte, moved to bit `to`. Each shift is for an equal run of bytes."""
        v, b = self.v, self.b
        kind = ir.VectorType(I32, packed.type.count // 4)
        words, run = b.bitcast(packed, kind), kind.count // len(shifts)
        if not all(isinstance(shift, int) for shift in shifts):
            (shift,) = shifts
            words = b.shl(b.lshr(words, Vectors(b, kind.count).splat(b.trunc(shift, I32))), kind(to))
        elif min(shifts) >= to:
            words = b.lshr(words, kind([shift - to for shift in shifts for _ in range(run)]))
        elif max(shifts) <= to:
            words = b.shl(words, kind([to - shift for shift in shifts for _ in range(run)]))
        else:
            words = b.shl(b.lshr(words, kind([shift for shift in shifts for _ in range(run)])), kind(to))
        return v.as_bytes(b.and_(words, kind(((1 << bits) - 1 << to) * 0x01010101)))

    def nibbles(self, packed: Value, half: int) -> Value:
        """The low (0) or high (1) four bits of each byte."""
        return self.field(packed, [4 * half], 4)

    def own_bits(self, packed: Value, half: int) -> Value:
        """A byte for each weight in a half of some parts, with only its own bit of its part's four bytes, in place."""
        count = packed.type.count // 4 * HALF
        spread = self.v.pick(packed, (4 * (place // HALF) + 2 * half + place % HALF // 8 for place in range(count)))
        return self.b.and_(spread, ir.VectorType(I8, count)([1 << place % 8 for place in range(count)]))

    def flags(self, packed: Value, half: int) -> Value:
        """The same as booleans."""
        bits = self.own_bits(packed, half)
        return self.b.icmp_unsigned("==", bits, bits.type([1 << place % 8 for place in range(bits.type.count)]))
