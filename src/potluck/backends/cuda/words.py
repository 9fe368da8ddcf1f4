"""Loads of 32-bit words, and moves of their bits, for the kernels that read block formats.

Pointers are (1, strips). Further axes are made by `tl.join`, which keeps them within a thread.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.target_info import is_cuda


@triton.jit
def join_four(first, second, third, fourth):
    """Stack on a new last axis."""
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), first.shape + [4])  # noqa: RUF005


@triton.jit
def split_four(words):
    even, odd = tl.split(tl.reshape(words, words.shape[0], words.shape[1], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_number(start, DTYPE: tl.constexpr):
    return tl.load(start.to(tl.pointer_type(DTYPE))).to(tl.float32)


@triton.jit
def load_bits(start, DTYPE: tl.constexpr):
    """An unsigned integer at a multiple of its size, as a word."""
    return tl.load(start.to(tl.pointer_type(DTYPE))).to(tl.uint32)


@triton.jit
def load_pair(start):
    """Two words at a multiple of 8 bytes, in one load."""
    both = tl.load(start.to(tl.pointer_type(tl.uint64)))
    return both.to(tl.uint32), (both >> 32).to(tl.uint32)


@triton.jit
def load_vector(start):
    """Four words at a multiple of 16 bytes, in one load."""
    words = tl.multiple_of(start.to(tl.pointer_type(tl.uint32)), [16, 16])
    return tl.load(words[:, :, None] + tl.arange(0, 4))


@triton.jit
def load_pairs(start):
    """Four words at a multiple of 8 bytes."""
    first, second = load_pair(start)
    third, fourth = load_pair(start + 8)
    return join_four(first, second, third, fourth)


@triton.jit
def load_words(start):
    """Four words at a multiple of 4 bytes."""
    words = start.to(tl.pointer_type(tl.uint32))
    return join_four(tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3))


@triton.jit
def load_loose_word(start):
    """A word at an even address."""
    return load_bits(start, tl.uint16) | load_bits(start + 2, tl.uint16) << 16


@triton.jit
def load_loose_pair(start):
    """Two words at any address. No aligned word is read that has none of their bytes, as the tile may end there."""
    aligned, shift = align(start)
    middle = tl.load(aligned + 1)
    return funnel(tl.load(aligned), middle, shift), funnel(middle, tl.load(aligned + 2, shift != 0), shift)


@triton.jit
def load_loose_words(start):
    """The same for four."""
    aligned, shift = align(start)
    return cut(aligned, shift, shift != 0)


@triton.jit
def align(start):
    """The aligned word that holds a byte, and the number of bits below the byte."""
    address = start.to(tl.int64)
    return (address & -4).to(tl.pointer_type(tl.uint32)), (address.to(tl.uint32) & 3) * 8


@triton.jit
def cut(words, shift, has_fifth):
    """Four words, from `shift` bits into five aligned ones."""
    first, second, third, fourth = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    low = join_four(first, second, third, fourth)
    high = join_four(second, third, fourth, tl.load(words + 4, has_fifth))
    return funnel(low, high, shift[:, :, None])


@triton.jit
def funnel(low, high, shift):
    """The word that starts `shift` bits into two."""
    return ((high.to(tl.uint64) << 32 | low) >> shift).to(tl.uint32)


@triton.jit
def low_half(word):
    """The float16 in a word's low bits."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def spread_bits(bits, PLACE: tl.constexpr):
    """A strip's 32 bits, each moved to one PLACE in a byte of its own, as (1, strips, word, run)."""
    first = join_four(bits, bits >> 4, bits >> 8, bits >> 12)
    second = join_four(bits >> 16, bits >> 20, bits >> 24, bits >> 28)
    return (tl.join(first, second) & 15) * (0x00204081 << PLACE) & (0x01010101 << PLACE)


@triton.jit
def pick_bytes(low, high, places):
    """Four of the eight bytes of two words. Each of the low four nibbles of `places` names one, from 0 to 7."""
    if is_cuda():
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, places], tl.uint32, is_pure=True, pack=1
        )
    else:
        picked = funnel(low, high, (places & 7) * 8) & 0xFF
        for byte in tl.static_range(1, 4):
            picked |= (funnel(low, high, (places >> 4 * byte & 7) * 8) & 0xFF) << 8 * byte
    return picked
