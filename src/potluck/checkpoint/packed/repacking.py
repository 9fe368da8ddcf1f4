"""Recipes that put levels and their scales, which checkpoints keep apart, into the blocks that kernels take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from potluck.checkpoint.recipes import as_floats
from potluck.checkpoint.tensors import Bytes, StoredTensor
from potluck.formats import HEAD_BYTES, NVFP4_PAIRS, Format

Floats: TypeAlias = NDArray[np.float32]
_CACHED_NUMBERS = 1 << 14
TURNED_ROWS = 32  # at a time
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight neighbouring rows, among the nibbles of an AWQ word


@dataclass(frozen=True)
class Affine:
    """Rows of levels of some `bits`, with no gaps, and zero in the middle of their range. A unit is a row.

    `levels` is (rows, bytes). `scales` has a column for each `group`, and a row for one or more of those.
    """

    levels: StoredTensor
    scales: StoredTensor
    format: Format
    bits: int
    group: int
    is_signed: bool = False
    column_groups: StoredTensor | None = None  # the group of each column, if they were quantised in act-order

    @property
    def unit_bytes(self) -> int:
        return self.format.size_bytes(8 * self.levels.shape[1] // self.bits)

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        factors = [_beside(self.scales, self.levels, first, count), *self._offset_inputs(first, count)]
        return [self.levels.rows(first, count), *factors, *filter(None, [self.column_groups])]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        blocks = np.empty((count, self.unit_bytes // self.format.block_bytes, self.format.block_bytes), np.uint8)
        levels = inputs[0] if self.bits in (4, 8) else _widened(inputs[0], self.bits)
        _put_levels(blocks, levels ^ np.uint8(0x80) if self.bits == 8 and not self.is_signed else levels)
        scales = self._by_row(as_floats(inputs[1], self.scales.format.name), first, count)
        offsets, span = self._offsets(scales, first, inputs[2:]), self.group // self.format.block
        if span > 1:
            scales, offsets = (values.repeat(span, 1)[:, : blocks.shape[1]] for values in (scales, offsets))
        _put_factors(blocks, scales, offsets)
        return blocks

    def _offset_inputs(self, first: int, count: int) -> list[StoredTensor]:
        return []

    def _offsets(self, scales: Floats, first: int, inputs: list[Bytes]) -> Floats:
        return scales * np.float32(_block_zero(self.bits) - 2 ** (self.bits - 1))

    def _by_row(self, values: Floats, first: int, count: int) -> Floats:
        return _by_row(values, self.scales, self.levels, first, count)


@dataclass(frozen=True, kw_only=True)
class WithZeros(Affine):
    """Zero is away from the middle, by a signed byte for each scale."""

    zeros: StoredTensor

    def _offset_inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [_beside(self.zeros, self.levels, first, count)]

    def _offsets(self, scales: Floats, first: int, inputs: list[Bytes]) -> Floats:
        zeros = self._by_row(inputs[0].view(np.int8).astype(np.float32), first, len(scales))
        return scales * (np.float32(_block_zero(self.bits) - 2 ** (self.bits - 1)) - zeros)


@dataclass(frozen=True, kw_only=True)
class WithPackedZeros(Affine):
    """The levels that stand for zero are packed as the others are, but a word has those of neighbouring rows."""

    zeros: StoredTensor

    def _offset_inputs(self, first: int, count: int) -> list[StoredTensor]:
        top, bottom = first * self.bits // 32, -(-(first + count) * self.bits // 32)
        return [self.zeros.rows(top, bottom - top)]

    def _offsets(self, scales: Floats, first: int, inputs: list[Bytes]) -> Floats:
        words, shifts = inputs[0].view(np.uint32).reshape(-1, 1, scales.shape[1]), _shifts(self.bits)[:, None]
        zeros = (words >> shifts & 2**self.bits - 1).reshape(-1, scales.shape[1])[first % len(shifts) :]
        return scales * (np.float32(_block_zero(self.bits)) - zeros[: len(scales)].astype(np.float32))


@dataclass(frozen=True, kw_only=True)
class WithBiases(Affine):
    """MLX's: a bias is the value of level 0."""

    biases: StoredTensor

    def _offset_inputs(self, first: int, count: int) -> list[StoredTensor]:
        return [self.biases.rows(first, count)]

    def _offsets(self, scales: Floats, first: int, inputs: list[Bytes]) -> Floats:
        biases = as_floats(inputs[0], self.biases.format.name).reshape(scales.shape)
        return biases + scales * np.float32(_block_zero(self.bits)) if self.bits == 8 else biases


@dataclass(frozen=True, kw_only=True)
class Turned:
    """GPTQ's and AWQ's, whose tensors have the inputs first. `memory.repack` turns them. A unit is TURNED_ROWS.

    A word of GPTQ's levels has neighbouring columns, and any other word has neighbouring rows.
    """

    levels: StoredTensor
    scales: StoredTensor  # (groups, rows)
    zeros: StoredTensor
    format: Format
    group: int
    column_groups: StoredTensor | None  # the group of each column
    is_sorted: bool  # whether those may be in any order, so that columns must be sorted by them
    is_awq: bool
    zeros_less_one: bool  # as in GPTQ's first version

    @property
    def bits(self) -> int:
        return 32 * self.zeros.shape[1] // self.scales.shape[1]

    @property
    def columns(self) -> int:
        return 8 * self.levels.size_bytes // self.bits // self.scales.shape[1]

    @property
    def unit_bytes(self) -> int:
        return self.format.size_bytes(TURNED_ROWS * self.columns)

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        """Any row has bits all over them."""
        return [self.levels, self.scales, self.zeros, *filter(None, [self.column_groups])]

    def heads(self, scales: Bytes, zeros: Bytes) -> Bytes:
        """Those of blocks, as (groups, rows, bytes), from some of the groups."""
        words, shifts = zeros.view(np.uint32), _shifts(self.bits)
        if self.zeros_less_one:  # which GPTQModel takes from whole words, with borrows
            words = words + np.sum(1 << shifts, dtype=np.uint32)
        levels = np.empty((len(words), len(shifts)), np.float32)
        for place, shift in enumerate(shifts[list(AWQ_PLACES)] if self.is_awq else shifts):
            levels[:, place] = words >> shift & 2**self.bits - 1
        values = as_floats(scales, self.scales.format.name).reshape(-1, self.scales.shape[1])
        heads = np.empty((*values.shape, HEAD_BYTES), np.uint8)
        _put_factors(heads, values, values * (np.float32(_block_zero(self.bits)) - levels.reshape(values.shape)))
        return heads


@dataclass(frozen=True)
class Nvfp4:
    """Rows of E2M1 values, a byte of scale for each 16, and a factor or a divisor for many rows. A unit is a row."""

    levels: StoredTensor
    scales: StoredTensor
    factors: StoredTensor | None = None
    divides: bool = False

    @property
    def unit_bytes(self) -> int:
        return NVFP4_PAIRS.size_bytes(2 * self.levels.shape[1])

    def inputs(self, first: int, count: int) -> list[StoredTensor]:
        factors = [_beside(self.factors, self.levels, first, count)] if self.factors else []
        return [self.levels.rows(first, count), self.scales.rows(first, count), *factors]

    def make(self, first: int, count: int, inputs: list[Bytes]) -> Bytes:
        blocks = np.empty((count, self.unit_bytes // NVFP4_PAIRS.block_bytes, NVFP4_PAIRS.block_bytes), np.uint8)
        _put_levels(blocks, inputs[0])
        blocks.view(np.uint32)[..., 1] = inputs[1].view(np.uint32).reshape(count, -1)
        factors = np.ones((1, 1), np.float32)
        if self.factors:
            factors = _by_row(as_floats(inputs[2], self.factors.format.name), self.factors, self.levels, first, count)
        blocks.view(np.float32)[..., 0] = 1 / factors if self.divides else factors
        return blocks


def sorted_by(stored: StoredTensor) -> StoredTensor | None:
    """The groups by which a matrix's columns are sorted as it is read, if they are. Its inputs must be sorted too."""
    recipe = stored.recipe
    if isinstance(recipe, Affine) or (isinstance(recipe, Turned) and recipe.is_sorted):
        return recipe.column_groups
    return None


def whole_bytes(parts: Iterable[StoredTensor]) -> int:
    """The size of the largest of these that should be read whole, as any piece of it costs as much."""
    return max((part.size_bytes for part in parts if isinstance(part.recipe, Turned)), default=0)


def costly_scales(stored: StoredTensor) -> StoredTensor | None:
    """A matrix's scales, if a few of its values cannot be read by themselves."""
    recipe = stored.recipe
    return recipe.scales if isinstance(recipe, Turned) or (isinstance(recipe, Affine) and sorted_by(stored)) else None


def _block_zero(bits: int) -> int:
    """The stored level that is 0 in a block, whose bytes are signed."""
    return 128 if bits == 8 else 0


def _put_factors(blocks: Bytes, scales: Floats, offsets: Floats) -> None:
    """`blocks` is (rows, blocks, bytes)."""
    heads = blocks.view(np.float32)
    heads[..., 0], heads[..., 1] = scales, offsets


def _put_levels(blocks: Bytes, levels: Bytes) -> None:
    """As one item for each block, which numpy copies much faster than short rows."""
    item = np.dtype((np.void, blocks.shape[2] - HEAD_BYTES))
    blocks[..., HEAD_BYTES:].view(item)[..., 0] = levels.view(item).reshape(blocks.shape[:2])


def _widened(packed: Bytes, bits: int) -> Bytes:
    """Levels of fewer bits as nibbles or bytes. Eight are read as one number, whose halves are moved apart."""
    width, kind = (4, np.uint32) if bits < 4 else (8, np.uint64)
    padded = np.concatenate([packed, np.zeros(8, np.uint8)])
    numbers: NDArray[np.unsignedinteger] = np.ndarray(len(packed) // bits, kind, padded, strides=(bits,)).copy()
    masks = {count: sum((1 << count * bits) - 1 << at * width for at in range(0, 8, 2 * count)) for count in (4, 2, 1)}
    for first in range(0, len(numbers), _CACHED_NUMBERS):
        lower = numbers[first : first + _CACHED_NUMBERS]
        for count, mask in masks.items():
            upper = lower << kind(count * (width - bits))
            upper &= kind(mask << count * width)
            lower &= kind(mask)
            lower |= upper
    return numbers.view(np.uint8)


def _shifts(bits: int) -> NDArray[np.uint32]:
    return np.arange(0, 32, bits, dtype=np.uint32)


def _beside(factors: StoredTensor, levels: StoredTensor, first: int, count: int) -> StoredTensor:
    """The rows of `factors` for some rows of `levels`, of which each serves an equal number."""
    height = levels.shape[0] // factors.shape[0]
    return factors.rows(first // height, (first + count - 1) // height - first // height + 1)


def _by_row(values: Floats, factors: StoredTensor, levels: StoredTensor, first: int, count: int) -> Floats:
    """Their values, with a row for each of those rows."""
    height, values = levels.shape[0] // factors.shape[0], values.reshape(-1, factors.shape[1])
    return values if height == 1 else values[np.arange(first, first + count) // height - first // height]
