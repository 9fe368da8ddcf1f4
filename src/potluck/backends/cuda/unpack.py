"""Reading block formats inside a kernel, as `potluck.formats` describes them.

A thread takes a strip of 32 weights, which is two runs of 16 neighbours. Every format is first brought to one form:
eight words with a level in each byte, and a scale and an offset for each run. Tensors are (rows, strips, ...), and
further axes are made by `tl.join`, which keeps them within a thread.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from potluck.backends.cuda.unpack_iq import look_up_nibbles, read_grid, read_iq4
from potluck.backends.cuda.words import (
    align,
    cut,
    funnel,
    load_bits,
    load_loose_word,
    load_loose_words,
    load_number,
    load_pair,
    load_pairs,
    load_vector,
    load_words,
    low_half,
    pick_bytes,
    split_four,
    spread_bits,
)

NIBBLES = tl.constexpr(0x0F0F0F0F)


@triton.jit
def strip_column(strip, run, FORMAT: tl.constexpr):
    """The column at which a run starts."""
    if FORMAT == "q2_k" or FORMAT == "q3_k" or FORMAT == "q4_k" or FORMAT == "q5_k":
        column = strip // 2 * 64 + strip % 2 * 16 + run * 32
    elif FORMAT == "q6_k":
        column = strip // 4 * 128 + strip % 4 * 16 + run * 64
    else:
        column = strip * 32 + run * 16
    return column


@triton.jit
def read_strips(row, strip, table, FORMAT: tl.constexpr):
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
    elif FORMAT == "q2_k":
        words, scales, offsets = _q2_k(row + strip // 8 * 84, (strip % 8).to(tl.uint32))
    elif FORMAT == "q3_k":
        words, scales, offsets = _q3_k(row + strip // 8 * 110, (strip % 8).to(tl.uint32))
    elif FORMAT == "q4_1" or FORMAT == "q5_1":
        words, scale, offset = _with_offset(row, strip, FORMAT)
        scales, offsets = tl.join(scale, scale), tl.join(offset, offset)
    elif FORMAT == "nvfp4_pairs":
        words, scales = _nvfp4(row + strip // 2 * 40, strip % 2, table)
        offsets = scales * -128
    elif FORMAT == "affine4_32" or FORMAT == "affine4_64" or FORMAT == "affine4_128":
        words, scales, offsets = _affine(
            row, strip, 4, 1 if FORMAT == "affine4_32" else 2 if FORMAT == "affine4_64" else 4
        )
    elif FORMAT == "affine8_32" or FORMAT == "affine8_64":
        words, scales, offsets = _affine(row, strip, 8, 1 if FORMAT == "affine8_32" else 2)
    elif FORMAT == "iq4_nl" or FORMAT == "iq4_xs":
        words, scales = read_iq4(row, strip, table, FORMAT)
        offsets = scales * -128
    elif FORMAT == "iq3_s" or FORMAT == "iq3_xxs" or FORMAT == "iq2_s" or FORMAT == "iq2_xs" or FORMAT == "iq2_xxs":
        words, scales = read_grid(row, strip, table, FORMAT)
        offsets = scales * -64
    else:
        words, scale, zero_level = _short_block(row, strip, FORMAT)
        scales = tl.join(scale, scale)
        offsets = scales * -zero_level
    if FORMAT == "q4_0" or FORMAT == "q4_1" or FORMAT == "q4_k":  # their high nibbles are left where they lie
        scales *= tl.where(tl.arange(0, 2) == 0, 1.0, 0.0625)
    return words.reshape(ROWS, STRIPS, 4, 2), scales.reshape(ROWS, STRIPS, 2), offsets.reshape(ROWS, STRIPS, 2)


@triton.jit
def _short_block(row, strip, FORMAT: tl.constexpr):
    zero_level = 0.0
    if FORMAT == "q8_0":
        block = row + strip * 34
        aligned, shift = align(block + 2)
        words = tl.join(cut(aligned, shift, None), cut(aligned + 4, shift, shift != 0)) ^ 0x80808080
        scale, zero_level = load_number(block, tl.float16), 128.0
    elif FORMAT == "q4_0":
        block = row + strip * 18
        words = _nibbles_in_place(load_loose_words(block + 2))
        scale, zero_level = load_number(block, tl.float16), 8.0
    elif FORMAT == "q5_0":
        block = row + strip * 22
        words = _nibbles(load_loose_words(block + 6)) | spread_bits(load_loose_word(block + 2), 4)
        scale, zero_level = load_number(block, tl.float16), 16.0
    elif FORMAT == "fp8":
        block = row + strip * 36
        words = tl.join(load_words(block + 4), load_words(block + 20))
        scale = load_number(block, tl.float32)
    elif FORMAT == "nf4":
        block = row + strip * 20
        packed = load_words(block + 4)
        words = _neighbours((packed >> 4) & NIBBLES | (packed & NIBBLES) << 4)
        scale = load_number(block, tl.float32)
    else:
        block = row + strip * 17
        places = (
            _nibbles(load_loose_words(block + 1)) if FORMAT == "mxfp4" else _neighbours(load_loose_words(block + 1))
        )
        words = (places & 0x07070707) << 2 | (places & 0x08080808) << 4  # as E4M3, 64 times too small
        scale = tl.maximum(tl.load(block).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return words, scale, zero_level


@triton.jit
def _with_offset(row, strip, FORMAT: tl.constexpr):
    if FORMAT == "q4_1":
        block = row + strip * 20
        factors, words = load_bits(block, tl.uint32), _nibbles_in_place(load_words(block + 4))
    else:
        block = row + strip * 24
        factors, fifths = load_pair(block)
        words = _nibbles(load_pairs(block + 8)) | spread_bits(fifths, 4)
    return words, low_half(factors), low_half(factors >> 16)


@triton.jit
def _affine(row, strip, BITS: tl.constexpr, STRIPS: tl.constexpr):
    block = row + strip // STRIPS * (8 + 4 * BITS * STRIPS)
    body = block + 8 + strip % STRIPS * 4 * BITS
    scale, offset = load_pair(block)
    scale, offset = scale.to(tl.float32, bitcast=True), offset.to(tl.float32, bitcast=True)
    if BITS == 4:
        words = _neighbours(load_pairs(body))
    else:
        words = tl.join(load_pairs(body), load_pairs(body + 16)) ^ 0x80808080
        offset -= 128 * scale
    return words, tl.join(scale, scale), tl.join(offset, offset)


@triton.jit
def _nvfp4(block, strip, table):
    """Its table has twice its values, plus 128."""
    factor, both = load_pair(block)
    first, second = look_up_nibbles(load_pairs(block + 8 + strip * 16), table)
    both >>= (strip * 16).to(tl.uint32)
    small = (tl.join(both << 20, both << 12) & 0x07F00000).to(tl.float32, bitcast=True)  # E4M3 in float32's places
    return _in_order(first, second), small * 2.0**119 * factor.to(tl.float32, bitcast=True)[:, :, None]


@triton.jit
def _q2_k(block, strip):
    """The second run's levels are left where they lie, four times too large."""
    packed = load_words(block + 16 + strip // 4 * 32 + strip % 2 * 16) >> ((strip & 2) * 2)[:, :, None]
    both = load_bits(block + strip // 2 * 4, tl.uint32) >> strip % 2 * 8  # in its first byte and its third
    factors = load_bits(block + 80, tl.uint32)
    scales = _scaled_bytes(both & 0x0F | both >> 8 & 0x0F00, low_half(factors))
    offsets = _scaled_bytes(both >> 4 & 0x0F | both >> 12 & 0x0F00, -low_half(factors >> 16))
    return (
        tl.join(packed & 0x03030303, packed & 0x0C0C0C0C),
        scales * tl.where(tl.arange(0, 2) == 0, 1.0, 0.25),
        offsets,
    )


@triton.jit
def _q3_k(block, strip):
    """So are these."""
    aligned, shift = align(block)
    high = cut(aligned + strip % 2 * 4, shift + (strip & 6), None)
    low = cut(aligned + (8 + strip // 4 * 8 + strip % 2 * 4), shift + (strip & 2) * 2, None)
    words = tl.join(low & 0x03030303 | high << 2 & 0x04040404, low & 0x0C0C0C0C | high << 3 & 0x10101010)
    nibbles, last = aligned + (24 + strip // 2 % 2), tl.load(aligned + 27)
    lows = funnel(tl.load(nibbles), tl.load(nibbles + 1), shift + strip % 2 * 8 + (strip & 4))
    highs = funnel(tl.load(aligned + 26), last, shift + strip % 2 * 8 + (strip & 6))
    both, factor = lows & 0x0F000F | highs << 4 & 0x300030, low_half(last >> shift)
    scales = _scaled_bytes(both | both >> 8, factor) - 32 * factor[:, :, None]
    return words, scales * tl.where(tl.arange(0, 2) == 0, 1.0, 0.25), scales * -4


@triton.jit
def _q4_k(block, strip, FIFTH_BITS: tl.constexpr):
    if FIFTH_BITS:
        fifths = load_vector(block + 16 + strip % 2 * 16) >> (strip // 2 * 2).to(tl.uint32)[:, :, None]
        words = _nibbles(load_vector(block + 48 + strip * 16)) | tl.join(fifths << 4, fifths << 3) & 0x10101010
    else:
        words = _nibbles_in_place(load_vector(block + 16 + strip * 16))
    factors, scales, minimums, shared = split_four(load_vector(block))
    shift = (strip // 2 % 2 * 16).to(tl.uint32)
    scales, minimums, shared = scales >> shift, minimums >> shift, shared >> shift
    scales = tl.where(strip < 4, scales & 0x3F3F, shared & 0x0F0F | (scales >> 2) & 0x3030)
    minimums = tl.where(strip < 4, minimums & 0x3F3F, (shared >> 4) & 0x0F0F | (minimums >> 2) & 0x3030)
    return words, _scaled_bytes(scales, low_half(factors)), _scaled_bytes(minimums, -low_half(factors >> 16))


@triton.jit
def _q6_k(block, strip):
    aligned, shift = align(block)
    high = cut(aligned + (32 + strip // 4 * 8 + strip % 2 * 4), shift + (strip & 2).to(tl.uint32), None)
    words = _nibbles(cut(aligned + strip * 4, shift, None)) | tl.join(high << 4, high) & 0x30303030
    scale = block + (192 + strip // 4 * 8 + strip % 4)
    scales = tl.join(load_number(scale, tl.int8), load_number(scale + 4, tl.int8))
    return words, scales * load_number(block + 208, tl.float16)[:, :, None]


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
    even, odd = words & NIBBLES, words >> 4 & NIBBLES
    return _in_order(pick_bytes(even, odd, 0x5140), pick_bytes(even, odd, 0x7362))


@triton.jit
def _in_order(first, second):
    """A strip, from the first and the second four levels of each eight."""
    return tl.permute(tl.reshape(tl.join(first, second), first.shape[0], first.shape[1], 2, 4), 0, 1, 3, 2)
