"""The integer arithmetic of `gemm`: four levels of a row at a time, times a vector of tokens' rounded activations."""

from functools import reduce
from typing import Any

from llvmlite import ir

from potluck.backends.cpu import target as layouts
from potluck.backends.cpu.codegen import integer
from potluck.backends.cpu.codegen.decoders import decoder_for
from potluck.backends.cpu.codegen.decoders.base import Part
from potluck.backends.cpu.codegen.vectors import FLOAT, I8, I16, I32, I64, Grid, Value, Vectors
from potluck.backends.cpu.target import BLOCK, HALF, PANEL, has_feature
from potluck.formats import Format

# An unpacked part has 4 * BLOCK bytes. After its levels come their signs, and each half's scale and offset.
_SIGNS, _SCALES, _OFFSETS = BLOCK, 2 * BLOCK, 2 * BLOCK + 8


class PanelProduct:
    """Products that share a scale are summed as integers. Taken from the levels' middle, most fit in 16 bits."""

    def __init__(self, v: Vectors, format: Format) -> None:
        self._v, self._format = v, format
        self._decoder = decoder = decoder_for(v, format)
        lowest, highest = decoder.lowest, decoder.highest
        self._middle = (lowest + highest + 1) // 2 if decoder.has_minimum else decoder.centre
        # x86 needs unsigned levels. Without VNNI, two products of more than 7 bits would saturate.
        self._moves_signs = highest - lowest > 127 and not integer.has_dot_product()
        self._bias = 0 if self._moves_signs or has_feature("dotprod") else max(0, -lowest)
        reach = max(highest - self._middle, self._middle - lowest)
        self._in_words = not integer.has_dot_product() and integer.fits_16_bits(reach, decoder.group // 2)

    def unpack(self, block: Value, out: Value) -> None:
        v, b, decoder = self._v, self._v.b, self._decoder
        for index in range(self._format.block // BLOCK):
            part, target = Part(block, index), v.at(out, index, 4 * BLOCK)
            for half in range(2):
                if self._moves_signs:
                    levels, signs = decoder.magnitudes([part], half)
                    v.store(signs, v.at(target, _SIGNS + half * HALF))
                else:
                    levels = decoder.levels([part], half)
                v.store(b.add(levels, levels.type(self._bias)), v.at(target, half, HALF))
            for group in range(BLOCK // decoder.group):
                scale = decoder.scale(part, group)
                v.store(scale, v.at(target, _SCALES + 4 * group))
                if decoder.has_minimum:
                    offset = b.fsub(b.fmul(scale, FLOAT(self._middle - decoder.centre)), decoder.minimum(part, group))
                    v.store(offset, v.at(target, _OFFSETS + 4 * group))

    def multiply(self, rows: list[Value], inputs: Value, places: Grid) -> None:
        """Add to the sums at `places` the products of a part of each row with a block of a panel."""
        step = len(rows) // 2 if self._moves_signs else len(rows)  # the signs need registers
        for first in range(0, len(rows), step):
            for group in range(BLOCK // self._decoder.group):
                self._multiply_group(rows[first : first + step], inputs, places[first : first + step], group)

    def _multiply_group(self, rows: list[Value], inputs: Value, places: Grid, group: int) -> None:
        v, b, decoder, vectors = self._v, self._v.b, self._decoder, range(len(places[0]))
        bytes_, words = ir.VectorType(I8, 4 * v.lanes), ir.VectorType(I16, 2 * v.lanes)
        halves = range(2) if decoder.group == BLOCK else [group]

        def read(row: Value | int, vector: int, kind: Any = None) -> Value:
            return v.load(v.at(v.at(inputs, row, PANEL * 4), vector, v.lanes * 4), kind)

        def sums(vector: int) -> Value:
            return reduce(b.add, (read(layouts.PANEL_HALF_SUMS + half, vector, words) for half in halves))

        def start(vector: int) -> Value:
            own = sums(vector) if self._in_words else integer.add_pairs(v, sums(vector))
            return b.mul(own, own.type(-self._middle - self._bias))

        def scaled_sum(vector: int) -> Value:
            if decoder.group == BLOCK:
                return read(layouts.PANEL_SUMS, vector)
            return b.fmul(b.sitofp(integer.add_pairs(v, sums(vector)), v.floats), read(layouts.PANEL_SCALES, vector))

        def four_bytes(address: Value) -> Value:
            return b.bitcast(v.splat(v.load(address, I32)), bytes_)

        totals = [[v.variable(start(vector)) for vector in vectors] for _ in rows]
        # LLVM would unroll a loop of known length, and reorder the sums until they no longer fit in registers.
        with v.loop(v.opaque(I64(decoder.group // 4))) as step:
            four = v.at(step, group * HALF // 4)
            values = [read(four, vector, bytes_) for vector in vectors]
            for row, own in zip(rows, totals, strict=True):
                levels = four_bytes(v.at(row, four, 4))
                for total, value in zip(own, values, strict=True):
                    if self._moves_signs:
                        value = integer.with_signs(v, value, four_bytes(v.at(v.at(row, _SIGNS), four, 4)))
                    b.store(self._add(b.load(total), levels, value), total)
        scaled_sums = [scaled_sum(vector) for vector in vectors if decoder.has_minimum]
        for row, own, targets in zip(rows, totals, places, strict=True):
            scale, offset = (v.splat(v.load(v.at(row, at + 4 * group), FLOAT)) for at in (_SCALES, _OFFSETS))
            for vector, target in enumerate(targets):
                whole = integer.add_pairs(v, b.load(own[vector])) if self._in_words else b.load(own[vector])
                factor = b.fmul(scale, read(layouts.PANEL_SCALES, vector))
                total = v.multiply_add(b.sitofp(whole, v.floats), factor, v.load(target))
                v.store(v.multiply_add(offset, scaled_sums[vector], total) if decoder.has_minimum else total, target)

    def _add(self, total: Value, levels: Value, values: Value) -> Value:
        if self._in_words:
            return self._v.b.add(total, integer.multiply_pairs(self._v, levels, values))
        return integer.multiply_fours(self._v, total, levels, values)
