"""The integer arithmetic of `gemv` for a long block.

Scaling each vector of products would cost more than making it. So the vectors are first added up, two at a time, until
one is left that has a lane for each of the block's eight parts. That needs no shuffled scales, and one conversion.
"""

from dataclasses import dataclass, replace

from llvmlite import ir

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen import integer
from potluck.backends.cpu.codegen.decoders.base import Part
from potluck.backends.cpu.codegen.decoders.long import LongDecoder
from potluck.backends.cpu.codegen.vectors import I16, I32, INTS, WORDS, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF, LANES, LONG, SPAN_BLOCKS

_PARTS = LONG // BLOCK


@dataclass(frozen=True)
class _Sums:
    values: Value  # 32-bit lanes
    parts: list[int]  # the one that each lane belongs to
    products: int = 0  # in each of a lane's two 16-bit sums, or 0 if a lane is one number


class LongProduct:
    """A long block of weights, to multiply by a few tokens."""

    def __init__(self, v: Vectors, decoder: LongDecoder, block: Value) -> None:
        self._v, self._decoder, self._block = v, decoder, block
        self._eight = Vectors(v.b, LANES)
        self._scales = decoder.whole_scales(block)
        self._largest = max(decoder.highest, -decoder.lowest)
        self._in_words = not integer.has_dot_product() and integer.fits_16_bits(self._largest, 4)
        self._is_woven = self._in_words and layouts.WEAVES and decoder.weaves

    def add(self, inputs: list[Value], totals: list[Value]) -> None:
        """totals[token] += the block times the token's inputs, in 8 lanes."""
        v, b, eight, decoder = self._v, self._v.b, self._eight, self._decoder
        groups = self._woven_groups(inputs) if self._is_woven else self._groups(inputs)
        factor = eight.splat(decoder.factor(self._block))
        for own, input, total in zip(groups, inputs, totals, strict=True):
            whole = self._scaled(own)
            if decoder.centre:
                whole = b.sub(whole, b.mul(self._times_sums(self._scales, input), INTS(decoder.centre)))
            values = b.fmul(b.sitofp(whole, eight.floats), factor)
            if decoder.has_minimum:
                offsets = b.sitofp(self._times_sums(decoder.whole_minimums(self._block), input), eight.floats)
                values = eight.multiply_add(b.fneg(offsets), eight.splat(decoder.minimum_factor(self._block)), values)
            eight.accumulate(total, values, eight.load(v.at(input, layouts.LONG_SCALES)))

    def _groups(self, inputs: list[Value]) -> list[list[_Sums]]:
        """For each token, its vectors with a lane for each part."""
        v = self._v
        spans: list[list[list[_Sums]]] = [[] for _ in inputs]
        for first in range(0, _PARTS, SPAN_BLOCKS):
            parts = [Part(self._block, first + index) for index in range(SPAN_BLOCKS)]
            halves = integer.span_levels(self._decoder, parts)
            for own, input in zip(spans, inputs, strict=True):
                own.append(self._products(integer.span_operands(v, halves, v.at(input, first, BLOCK)), first))
        return [[self._reduce(list(vectors)) for vectors in zip(*own, strict=True)] for own in spans]

    def _woven_groups(self, inputs: list[Value]) -> list[list[_Sums]]:
        """The same, from a decoder that weaves its packed bytes, which are fewer than their products."""
        v, b = self._v, self._v.b
        spans: list[list[_Sums]] = [[] for _ in inputs]
        for first, levels in enumerate(self._decoder.woven_levels(self._block)):
            for own, input in zip(spans, inputs, strict=True):
                place = v.at(input, layouts.LONG_WOVEN + 2 * BLOCK * first)
                operands = integer.span_operands(v, [(vector, None) for vector in levels], place)
                words = b.add(*(integer.multiply_pairs(v, *pair) for pair in operands))
                own.append(_Sums(b.bitcast(words, INTS), [first] * 4 + [first + 4] * 4, 4))
        return [[self._reduce(own)] for own in spans]

    def _products(self, operands: list[integer.Operands], first: int) -> list[_Sums]:
        """A span's products. In 16 bits, a lane has a sum for either half, and in 32 each group has a vector."""
        v, b = self._v, self._v.b
        parts = [first + lane // 4 for lane in range(v.lanes)]
        if not self._in_words:
            return [_Sums(values, parts) for values in integer.group_products(v, self._decoder, operands)]
        halves = [integer.multiply_pairs(v, *pair) for pair in operands]
        if self._decoder.group == HALF:
            halves = v.weave(*halves)
        return [_Sums(b.bitcast(b.add(*halves), v.ints), parts, 4)]

    def _reduce(self, vectors: list[_Sums]) -> _Sums:
        """Add up each part's lanes. Until the last step, lanes stay within their 128 bits, as that is cheapest."""
        for taken in ((0, 1), (2, 3)), ((0, 2), (1, 3)):
            if len(vectors) > 1:
                count = self._v.lanes
                orders = [
                    [run + lane + count * side for run in range(0, count, 4) for side in range(2) for lane in lanes]
                    for lanes in taken
                ]
                pairs = zip(vectors[::2], vectors[1::2], strict=True)
                vectors = [self._add(*(self._shuffle(*pair, order) for order in orders)) for pair in pairs]
        sums = replace(vectors[0], values=self._v.settled(vectors[0].values))
        firsts = [sums.parts.index(part) for part in range(_PARTS)]
        result = self._shuffle(sums, sums, firsts)
        if len(sums.parts) > _PARTS:
            result = self._add(result, self._shuffle(sums, sums, [lane + 1 for lane in firsts]))
        return result

    def _shuffle(self, first: _Sums, second: _Sums, order: list[int]) -> _Sums:
        values = self._v.b.shuffle_vector(first.values, second.values, ir.VectorType(I32, len(order))(order))
        return _Sums(values, [(first.parts + second.parts)[lane] for lane in order], first.products)

    def _add(self, first: _Sums, second: _Sums) -> _Sums:
        b, products = self._v.b, 2 * first.products
        if products and integer.fits_16_bits(self._largest, products):
            words = b.add(_words(b, first.values), _words(b, second.values))
            return _Sums(b.bitcast(words, first.values.type), first.parts, products)
        return _Sums(b.add(self._widen(first), self._widen(second)), first.parts)

    def _widen(self, sums: _Sums) -> Value:
        """One number in each lane. If its two sums have scales of their own, those are applied."""
        if not sums.products:
            return sums.values
        v = Vectors(self._v.b, len(sums.parts))
        words = _words(v.b, sums.values)
        if self._decoder.group == BLOCK:
            return integer.add_pairs(v, words)
        return integer.multiply_words(v, words, _words(v.b, v.pick(v.b.bitcast(self._scales, INTS), sums.parts)))

    def _scaled(self, groups: list[_Sums]) -> Value:
        """Each part's products times their whole scales."""
        v, b = self._v, self._v.b
        if self._decoder.group == BLOCK:
            return b.mul(self._widen(groups[0]), self._scales)
        if self._in_words:
            return self._widen(groups[0])
        scales = (b.sext(v.pick(self._scales, range(half, 2 * _PARTS, 2)), INTS) for half in range(2))
        return b.add(*(b.mul(sums.values, own) for sums, own in zip(groups, scales, strict=True)))

    def _times_sums(self, numbers: Value, input: Value) -> Value:
        """For each part, its groups' numbers times the sums of their activations."""
        v = self._eight
        if self._decoder.group == BLOCK:
            return v.b.mul(numbers, v.load(v.at(input, layouts.LONG_SUMS), INTS))
        return integer.multiply_words(v, numbers, v.load(v.at(input, layouts.LONG_HALF_SUMS), WORDS))


def _words(b: ir.IRBuilder, lanes: Value) -> Value:
    return b.bitcast(lanes, ir.VectorType(I16, 2 * lanes.type.count))
