"""Reading block formats inside a kernel, as `potluck.formats` describes them.

A thread takes a strip of 32 weights, which is two runs of 16 neighbours. Every format is first brought to one form:
eight words with a level in each byte, and a scale and an offset for each run. Tensors are (rows, strips, ...), and
further axes are made by `tl.join`, which keeps them within a thread.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.jit
def strip_column(strip, run, FORMAT: tl.constexpr):
    """The column at which a run starts."""
    if FORMAT == "q4_k" or FORMAT == "q5_k":
        column = strip // 2 * 64 + strip % 2 * 16 + run * 32
    elif FORMAT == "q6_k":
        column = strip // 4 * 128 + strip % 4 * 16 + run * 64
    else:
        column = strip * 32 + run * 16
    return column


@triton.jit
def read_strips(row, strip, FORMAT: tl.constexpr):
    """Words as (rows, strips, 4, 2), and scales and offsets as (rows, strips, 2). The last axis is the run."""
    # Triton's versions differ on which axis a load's threads go along, so the loads are left only one.
    row, strip = tl.broadcast(row, strip)
    ROWS: tl.constexpr = row.shape[0]
    STRIPS: tl.constexpr = row.shape[1]
    row, strip = tl.reshape(row, 1, ROWS * STRIPS), tl.reshape(strip, 1, ROWS * STRIPS)
    if FORMAT == "q4_k":
        words, scales, offsets = _q4_k(row + strip // 8 * 144, strip % 8, False)
    elif FORMAT == "q5_k":
        words, scales, offsets = _q4_k(row + strip // 8 * 176, strip % 8, True)
    elif FORMAT == "q6_k":
        words, scales = _q6_k(row + strip // 8 * 210, strip % 8)
        offsets = scales * -32
    else:
        words, scale, zero_level = _short_block(row, strip, FORMAT)
        scales = tl.join(scale, scale)
        offsets = scales * -zero_level
    if FORMAT == "q4_0" or FORMAT == "q4_k":  # their high nibbles are left where they lie
        scales *= tl.where(tl.arange(0, 2) == 0, 1.0, 0.0625)
    return words.reshape(ROWS, STRIPS, 4, 2), scales.reshape(ROWS, STRIPS, 2), offsets.reshape(ROWS, STRIPS, 2)


@triton.jit
def _short_block(row, strip, FORMAT: tl.constexpr):
    zero_level = 0.0
    if FORMAT == "q8_0":
        block = row + strip * 34
        aligned, shift = _align(block + 2)
        words = tl.join(_cut(aligned, shift, None), _cut(aligned + 4, shift, shift != 0)) ^ 0x80808080
        scale, zero_level = _number(block, tl.float16), 128.0
    elif FORMAT == "q4_0":
        block = row + strip * 18
        words = _nibbles_in_place(_loose_words(block + 2))
        scale, zero_level = _number(block, tl.float16), 8.0
    elif FORMAT == "q5_0":
        block = row + strip * 22
        fifths = tl.join(_fifth_bits(block + 2), _fifth_bits(block + 4))
        words = _nibbles(_loose_words(block + 6)) | fifths
        scale, zero_level = _number(block, tl.float16), 16.0
    elif FORMAT == "fp8":
        block = row + strip * 36
        words = tl.join(_words(block + 4), _words(block + 20))
        scale = _number(block, tl.float32)
    elif FORMAT == "nf4":
        block = row + strip * 20
        packed = _words(block + 4)
        words = _neighbours((packed >> 4) & NIBBLES | (packed & NIBBLES) << 4)
        scale = _number(block, tl.float32)
    else:
        block = row + strip * 17
        places = _nibbles(_loose_words(block + 1)) if FORMAT == "mxfp4" else _neighbours(_loose_words(block + 1))
        words = (places & 0x07070707) << 2 | (places & 0x08080808) << 4  # as E4M3, 64 times too small
        scale = tl.maximum(tl.load(block).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return words, scale, zero_level


@triton.jit
def _q4_k(block, strip, FIFTH_BITS: tl.constexpr):
    if FIFTH_BITS:
        fifths = _vector(block + 16 + strip % 2 * 16) >> (strip // 2 * 2).to(tl.uint32)[:, :, None]
        words = _nibbles(_vector(block + 48 + strip * 16)) | tl.join(fifths << 4, fifths << 3) & 0x10101010
    else:
        words = _nibbles_in_place(_vector(block + 16 + strip * 16))
    factors, scales, minimums, shared = _split_four(_vector(block))
    shift = (strip // 2 % 2 * 16).to(tl.uint32)
    scales, minimums, shared = scales >> shift, minimums >> shift, shared >> shift
    scales = tl.where(strip < 4, scales & 0x3F3F, shared & 0x0F0F | (scales >> 2) & 0x3030)
    minimums = tl.where(strip < 4, minimums & 0x3F3F, (shared >> 4) & 0x0F0F | (minimums >> 2) & 0x3030)
    return words, _scaled_bytes(scales, _low_half(factors)), _scaled_bytes(minimums, -_low_half(factors >> 16))


@triton.jit
def _q6_k(block, strip):
    aligned, shift = _align(block)
    high = _cut(aligned + (32 + strip // 4 * 8 + strip % 2 * 4), shift + (strip & 2).to(tl.uint32), None)
    words = _nibbles(_cut(aligned + strip * 4, shift, None)) | tl.join(high << 4, high) & 0x30303030
    scale = block + (192 + strip // 4 * 8 + strip % 4)
    scales = tl.join(_number(scale, tl.int8), _number(scale + 4, tl.int8))
    return words, scales * _number(block + 208, tl.float16)[:, :, None]


@triton.jit
def join_four(first, second, third, fourth):
    """Stack on a new last axis."""
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), first.shape + [4])  # noqa: RUF005


@triton.jit
def _split_four(words):
    even, odd = tl.split(tl.reshape(words, words.shape[0], words.shape[1], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _vector(start):
    """Four words at a multiple of 16 bytes, in one load."""
    words = tl.multiple_of(start.to(tl.pointer_type(tl.uint32)), [16, 16])
    return tl.load(words[:, :, None] + tl.arange(0, 4))


@triton.jit
def _words(start):
    """Four words at a multiple of 4 bytes."""
    words = start.to(tl.pointer_type(tl.uint32))
    return join_four(tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3))


@triton.jit
def _loose_words(start):
    """Four words at any address. No aligned word is read that has none of their bytes, as the tile may end there."""
    aligned, shift = _align(start)
    return _cut(aligned, shift, shift != 0)


@triton.jit
def _align(start):
    """The aligned word that holds a byte, and the number of bits below the byte."""
    address = start.to(tl.int64)
    return (address & -4).to(tl.pointer_type(tl.uint32)), (address.to(tl.uint32) & 3) * 8


@triton.jit
def _cut(words, shift, has_fifth):
    """Four words, from `shift` bits into five aligned ones."""
    first, second, third, fourth = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    low = join_four(first, second, third, fourth)
    high = join_four(second, third, fourth, tl.load(words + 4, has_fifth))
    return ((high.to(tl.uint64) << 32 | low) >> shift[:, :, None]).to(tl.uint32)


@triton.jit
def _number(start, DTYPE: tl.constexpr):
    return tl.load(start.to(tl.pointer_type(DTYPE))).to(tl.float32)


@triton.jit
def _low_half(word):
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scaled_bytes(pair, factor):
    """Two bytes become numbers by way of a float's low bits, as a card's own conversion is slow."""
    first = (pair & 0xFF | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    second = (pair & 0xFF00 | 0x47000000).to(tl.float32, bitcast=True) - 2.0**15
    return tl.join(first * factor, second * factor)


@triton.jit
def _nibbles(words):
    return tl.join(words, words >> 4) & NIBBLES


@triton.jit
def _nibbles_in_place(words):
    return tl.join(words & NIBBLES, words & 0xF0F0F0F0)


@triton.jit
def _neighbours(words):
    """Like `_nibbles`, where a byte holds two neighbours, the first in its low half."""
    halves = tl.join(words & 0xFFFF, words >> 16)
    pairs = (halves | halves << 8) & 0x00FF00FF
    in_order = tl.reshape((pairs | pairs << 4) & NIBBLES, words.shape[0], words.shape[1], 2, 4)
    return tl.permute(in_order, 0, 1, 3, 2)


@triton.jit
def _fifth_bits(start):
    """Sixteen bits, each moved to the fifth bit of a byte."""
    bits = tl.load(start.to(tl.pointer_type(tl.uint16))).to(tl.uint32)
    return (join_four(bits, bits >> 4, bits >> 8, bits >> 12) & 15) * 0x02040810 & 0x10101010
