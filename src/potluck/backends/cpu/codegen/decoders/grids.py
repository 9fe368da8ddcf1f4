"""Decoders for IQ2 and IQ3. A run of 8 or 4 weights is an entry of a fixed grid of magnitudes, with a sign for each."""

from collections.abc import Sequence

from llvmlite import ir

from potluck import formats
from potluck.backends.cpu.codegen.decoders.base import Decoder, Part
from potluck.backends.cpu.codegen.decoders.long import LongDecoder
from potluck.backends.cpu.codegen.vectors import FLOAT, I8, I16, I32, INTS, WORDS, Value
from potluck.backends.cpu.target import BLOCK, HALF
from potluck.formats import Format, grid_of

_SIGNS = 128  # the place of the staged signs, after the places


class GridDecoder(LongDecoder):
    format: Format
    lowest, highest = -43, 43
    staged_bytes = _SIGNS + 32
    run = 8  # the weights in an entry
    unit = 1 / 8  # a scale is `factor * (2 * stored + 1) * unit`

    def places(self, block: Value) -> Value:
        """The number of each run's entry, in 16 bits."""
        raise NotImplementedError

    def signs(self, block: Value) -> Value:
        """32 bytes, with a bit for each weight that is set if it is negative."""
        raise NotImplementedError

    def stored_scales(self, block: Value) -> Value:
        """Unless a decoder says otherwise, they are the nibbles that end the block."""
        end = self.v.at(block, self.format.block_bytes)
        if self.group == BLOCK:
            return self.small_numbers(self.v.at(end, -4), 4)
        pairs = self.b.zext(self.bytes_at(end, -8, 8), INTS)
        return self.b.bitcast(self.b.and_(self.b.or_(pairs, self.b.shl(pairs, INTS(12))), INTS(0x000F000F)), WORDS)

    def whole_scales(self, block: Value) -> Value:
        stored = self.stored_scales(block)
        return self.b.add(self.b.add(stored, stored), stored.type(1))

    def factor(self, block: Value) -> Value:
        return self.b.fmul(super().factor(block), FLOAT(self.unit))

    def levels(self, parts: Sequence[Part], half: int) -> Value:
        entries = self._entries(parts, half)
        return self.b.select(self.flags(self._signs_of(parts), half), self.b.sub(entries.type(0), entries), entries)

    def magnitudes(self, parts: Sequence[Part], half: int) -> tuple[Value, Value]:
        bits = self.own_bits(self._signs_of(parts), half)
        carries = bits.type([max(1, 128 - (1 << place % 8)) for place in range(bits.type.count)])  # into the sign
        return self._entries(parts, half), self.b.add(bits, carries)

    def _entries(self, parts: Sequence[Part], half: int) -> Value:
        """Loaded one by one, as gathers are slower on most processors. As doubles, two take one instruction less."""
        v, kind = self.v, ir.DoubleType() if self.run == 8 else I32
        grid = v.table(self.format.name, lambda: grid_of(self.format), "uint8")
        places = v.at(self._once(self._staged, parts[0].block), parts[0].index, 2 * BLOCK // self.run)
        columns = (part * BLOCK + half * HALF + at for part in range(len(parts)) for at in range(0, HALF, self.run))
        numbers = (v.index(v.at(places, column // self.run, 2), I16) for column in columns)
        entries = v.vector_of([v.load(v.at(grid, number, self.run), kind) for number in numbers])
        return self.b.bitcast(entries, ir.VectorType(I8, HALF * len(parts)))

    def _signs_of(self, parts: Sequence[Part]) -> Value:
        staged = self._once(self._staged, parts[0].block)
        return self.bytes_at(self.v.at(staged, parts[0].index, 4), _SIGNS, 4 * len(parts))

    def stage(self, block: Value, target: Value) -> None:
        self.v.store(self.places(block), target)
        self.v.store(self.signs(block), self.v.at(target, _SIGNS))

    def _staged(self, block: Value) -> Value:
        if self.staged:
            return self.staged
        self.stage(block, target := self.v.stack(self.staged_bytes))
        return target

    def widened(self, bytes_: Value) -> Value:
        return self.b.zext(bytes_, ir.VectorType(I16, bytes_.type.count))

    def with_high_bits(self, low: Value, packed: Value) -> Value:
        """Bytes as 16-bit numbers. Their further bits are packed in 8 bytes, in order."""
        b, count = self.b, low.type.count
        bits, kind = 64 // count, ir.VectorType(I16, count)
        pairs = ir.VectorType(I32, 2 * count)([place for index in range(count) for place in (index * bits // 8, 8)])
        spread = b.bitcast(b.shuffle_vector(packed, packed.type(0), pairs), kind)
        moved = b.mul(spread, kind([256 >> index * bits % 8 for index in range(count)]))  # AVX2 has no such shift
        return b.or_(self.widened(low), b.and_(moved, kind((1 << bits) - 1 << 8)))

    def with_parity(self, sevens: Value) -> Value:
        """Seven signs of eight are stored. The last makes the number of negative ones even."""
        v, b = self.v, self.b
        folded = self.nibbles(b.xor(sevens, v.as_bytes(b.lshr(b.bitcast(sevens, INTS), INTS(4)))), 0)
        return b.or_(sevens, v.look_up_bytes([number.bit_count() % 2 * 128 for number in range(16)], folded))


class Iq2S(GridDecoder):
    format, group = formats.IQ2_S, HALF

    def places(self, block: Value) -> Value:
        return self.with_high_bits(self.bytes_at(block, 2, 32), self.bytes_at(block, 66, 8))

    def signs(self, block: Value) -> Value:
        return self.bytes_at(block, 34, 32)


class Iq3S(GridDecoder):
    format, lowest, highest, run, unit = formats.IQ3_S, -15, 15, 4, 1.0

    def places(self, block: Value) -> Value:
        return self.with_high_bits(self.bytes_at(block, 2, 64), self.bytes_at(block, 66, 8))

    def signs(self, block: Value) -> Value:
        return self.bytes_at(block, 74, 32)


class Iq2Xs(GridDecoder):
    """A run has 16 bits: nine of place, and then seven signs."""

    format, group = formats.IQ2_XS, HALF

    def places(self, block: Value) -> Value:
        runs = self._runs(block)
        return self.b.and_(runs, runs.type(511))

    def signs(self, block: Value) -> Value:
        runs = self._runs(block)
        return self.with_parity(self.b.trunc(self.b.lshr(runs, runs.type(9)), ir.VectorType(I8, 32)))

    def _runs(self, block: Value) -> Value:
        return self.v.load(self.v.at(block, 2), ir.VectorType(I16, 32))


class Iq3Xxs(GridDecoder):
    """Each part has a 32-bit word, with four times seven signs and then its scale."""

    format, lowest, highest, run, unit = formats.IQ3_XXS, -62, 62, 4, 1 / 4

    def places(self, block: Value) -> Value:
        return self.widened(self.bytes_at(block, 2, 64))

    def signs(self, block: Value) -> Value:
        b, words = self.b, self.words(block)
        pairs = b.or_(b.and_(words, INTS(0x3FFF)), b.and_(b.shl(words, INTS(2)), INTS(0x3FFF0000)))
        sevens = b.or_(b.and_(pairs, INTS(0x007F007F)), b.and_(b.shl(pairs, INTS(1)), INTS(0x7F007F00)))
        return self.with_parity(self.v.as_bytes(sevens))

    def stored_scales(self, block: Value) -> Value:
        return self.b.lshr(self.words(block), INTS(28))

    def words(self, block: Value) -> Value:
        return self.v.load(self.v.at(block, 66), INTS)


class Iq2Xxs(Iq3Xxs):
    """A part's word follows its four places."""

    format, lowest, highest, run, unit = formats.IQ2_XXS, -43, 43, 8, 1 / 8

    def places(self, block: Value) -> Value:
        return self.widened(self.v.as_bytes(self._alternate_words(block, 0)))

    def words(self, block: Value) -> Value:
        return self._alternate_words(block, 1)

    def _alternate_words(self, block: Value, first: int) -> Value:
        return self.v.pick(self.v.load(self.v.at(block, 2), ir.VectorType(I32, 16)), range(first, 16, 2))


DECODERS: dict[Format, type[Decoder]] = {kind.format: kind for kind in (Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs)}
