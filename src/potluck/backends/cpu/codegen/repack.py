"""Moving quantised levels about, for checkpoints that store them in another order than the kernels take.

These run on a reading thread, alone.
"""

from typing import Any

from llvmlite import ir

from potluck.backends.cpu.codegen.intrinsics import fields, inline
from potluck.backends.cpu.codegen.vectors import I8, I32, Value, Vectors

_QUAD = ir.VectorType(I32, 4)
_LINE_WORDS = 16


@inline
def _turn_quads(
    v: Vectors, source: Value, source_stride: Value, target: Value, target_stride: Value, flip: Value
) -> None:
    words = v.join([v.load(v.at(source, row, source_stride), _QUAD) for row in range(4)])
    flips = Vectors(v.b, 4).splat(v.b.trunc(flip, I32))
    for row in range(4):
        v.store(v.b.xor(v.pick(words, range(row, 16, 4)), flips), v.at(target, row, target_stride))


def turn_words_kernel(job: Any) -> None:
    """Transpose words, XOR `flip`, into rows of blocks that each take `words` of them. Sizes are multiples of 4."""
    source, source_stride, target, target_stride, rows, blocks, block_bytes, words, flip = fields(job, 9)
    for top in range(0, rows, _LINE_WORDS):
        for block in range(blocks):
            for word in range(0, words, 4):
                start, end = source + (block * words + word) * source_stride, target + block * block_bytes + 4 * word
                for row in range(top, min(top + _LINE_WORDS, rows), 4):
                    _turn_quads(start + 4 * row, source_stride, end + row * target_stride, target_stride, flip)


@inline
def _turn_nibbles(v: Vectors, start: Value, stride: Value) -> None:
    b, rows = v.b, [v.load(v.at(start, row, stride), _QUAD) for row in range(8)]
    for apart, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        for upper in (row for row in range(8) if not row & apart):
            change = b.and_(b.xor(b.lshr(rows[upper], _QUAD(4 * apart)), rows[upper + apart]), _QUAD(mask))
            rows[upper] = b.xor(rows[upper], b.shl(change, _QUAD(4 * apart)))
            rows[upper + apart] = b.xor(rows[upper + apart], change)
    for row, words in enumerate(rows):
        v.store(words, v.at(start, row, stride))


def turn_nibbles_kernel(job: Any) -> None:
    """Transpose, in place, the nibbles of each eight words that lie one below another."""
    data, rows, row_bytes = fields(job, 3)
    for row in range(0, rows, 8):
        for start in range(0, row_bytes, 16):
            _turn_nibbles(data + row * row_bytes + start, row_bytes)


@inline
def _gather_nibbles(v: Vectors, row: Value, count: Value, places: Value, scratch: Value) -> None:
    b = v.b
    with v.loop(count, 8) as index:
        packed = v.load(v.at(row, index), ir.VectorType(I8, 8))
        four = packed.type(4)
        low, high = b.and_(packed, packed.type(15)), b.lshr(packed, four)
        for plane, nibbles in enumerate((low, high, b.shl(low, four), b.shl(high, four))):
            v.store(nibbles, v.at(v.at(scratch, index), plane, count))
    with v.loop(count) as index:
        pair = (b.zext(v.load(v.at(v.at(places, index, 8), half, 4), I32), count.type) for half in (0, 1))
        v.store(b.or_(*(v.load(v.at(scratch, place), I8) for place in pair)), v.at(row, index))


def gather_nibbles_kernel(job: Any) -> None:
    """Rearrange the nibbles of each row, whose size is a multiple of 8. `scratch` is four times that size.

    The int32 `places` say where each nibble comes from: a byte's number, plus the row's size for its high half, plus
    twice that size if it goes to a high half.
    """
    data, rows, row_bytes, places, scratch = fields(job, 5)
    for row in range(rows):
        _gather_nibbles(data + row * row_bytes, row_bytes, places, scratch)
