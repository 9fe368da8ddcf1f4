"""Moving quantised levels about, for checkpoints that store them in another order than the kernels take.

These run on a reading thread, alone.
"""

from typing import Any

from llvmlite import ir

from potluck.backends.cpu.codegen.intrinsics import fields, inline
from potluck.backends.cpu.codegen.vectors import I8, I32, I64, Value, Vectors
from potluck.formats import HEAD_BYTES

_QUAD = ir.VectorType(I32, 4)
_LINE_WORDS = 16


@inline
def _turn_quads(
    v: Vectors, source: Value, source_stride: Value, target: Value, target_stride: Value, flip: Value
) -> None:
    starts = [v.at(source, row, source_stride) for row in range(4)]
    words, flips = v.join([v.load(start, _QUAD) for start in starts]), Vectors(v.b, 4).splat(v.b.trunc(flip, I32))
    for row in range(4):
        v.prefetch(v.at(starts[row], 2 * _LINE_WORDS, 4), near=False)
        v.store(v.b.xor(v.pick(words, range(row, 16, 4)), flips), v.at(target, row, target_stride))


@inline
def _put_head(v: Vectors, head: Value, block: Value, later_block: Value) -> None:
    v.store(v.load(head, I64), block)
    v.prefetch(later_block, near=False)
    v.prefetch(v.at(later_block, 64), near=False)


def turn_words_kernel(job: Any) -> None:
    """Fill rows of blocks from words, XOR `flip`, and heads that have the rows second. Sizes are multiples of 4.

    `width` is the stride of both, in items. Each row takes the next word, and the head that is `step` further.
    """
    words, heads, width, target, row_bytes, step, rows, blocks, block_bytes, flip = fields(job, 10)
    count = (block_bytes - HEAD_BYTES) // 4
    for top in range(0, rows, _LINE_WORDS):
        bottom = min(top + _LINE_WORDS, rows)
        for block in range(blocks):
            first = target + block * block_bytes
            for row in range(top, bottom):
                start = first + row * row_bytes
                _put_head(heads + (block * width + row * step) * HEAD_BYTES, start, start + _LINE_WORDS * row_bytes)
            for word in range(0, count, 4):
                source, start = words + 4 * (block * count + word) * width, first + HEAD_BYTES + 4 * word
                for row in range(top, bottom, 4):
                    _turn_quads(source + 4 * row, 4 * width, start + row * row_bytes, row_bytes, flip)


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
