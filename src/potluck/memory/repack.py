"""The parts of reading GPTQ, AWQ and act-order matrices that numpy is too slow for."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from potluck.backends.cpu.jit import get_kernel
from potluck.checkpoint.packed.repacking import (
    AWQ_PLACES,
    TURNED_ROWS,
    Affine,
    Turned,
    sorted_by,
)
from potluck.checkpoint.tensors import Bytes, StoredTensor
from potluck.errors import UnsupportedError
from potluck.formats import HEAD_BYTES
from potluck.units import MIB

REPACKING_KERNELS = ("turn_words", "turn_nibbles", "gather_nibbles")
_READ_BYTES = 2 * MIB


def turn(stored: StoredTensor, target: Bytes, read: Callable[[StoredTensor], Bytes]) -> None:
    """Any part of a `Turned` matrix takes a pass over all of it, so such a matrix should be one tile."""
    recipe, units = stored.recipe, stored.units()
    assert isinstance(recipe, Turned)
    size_bytes = len(units) * recipe.unit_bytes
    made = target if size_bytes == len(target) else np.empty(size_bytes, np.uint8)
    rows = range(units.start * TURNED_ROWS, units.stop * TURNED_ROWS)
    blocks = made.reshape(len(rows), -1, recipe.format.block_bytes)
    scales, zeros = (read(one).reshape(recipe.scales.shape[0], -1) for one in (recipe.scales, recipe.zeros))
    span, stored_rows = recipe.group // recipe.format.block, recipe.levels.shape[0] // blocks.shape[1]
    step = max(1, _READ_BYTES // recipe.levels.rows(0, stored_rows).size_bytes)
    for first in range(0, blocks.shape[1], step):
        band = blocks[:, first : first + step]
        levels = read(recipe.levels.rows(first * stored_rows, band.shape[1] * stored_rows))
        groups = np.arange(first, first + band.shape[1]) // span
        _turn_band(recipe, levels, recipe.heads(scales[groups].ravel(), zeros[groups].ravel()), rows, band)
    if recipe.column_groups:
        sort_columns(stored, blocks, read(recipe.column_groups))
    if made is not target:
        target[:] = made[stored.offset % recipe.unit_bytes :][: len(target)]


def column_order(stored: StoredTensor, groups: Bytes) -> NDArray[np.int32] | None:
    """The model's columns in the order in which a matrix is read, unless that is their own."""
    assert isinstance(stored.recipe, Affine | Turned)
    numbers = groups.view(np.int32)
    expected = np.arange(len(numbers), dtype=np.int32) // stored.recipe.group
    if np.array_equal(numbers, expected) or (numbers == -1).all():  # which compressed-tensors saves for no order
        return None
    if not sorted_by(stored):
        raise UnsupportedError(f"{stored.name} is in act-order, and config.json says otherwise. Set desc_act to true.")
    order = numbers.argsort(kind="stable").astype(np.int32)
    if not np.array_equal(numbers[order], expected):
        raise UnsupportedError(f"{stored.name} is in act-order with groups of unequal sizes. Use the original model.")
    return order


def sort_columns(stored: StoredTensor, blocks: Bytes, groups: Bytes) -> None:
    """Put whole rows' levels in the order of their groups, in which their scales already are."""
    if (order := column_order(stored, groups)) is None:
        return
    row_bytes = blocks[0].size
    places = np.arange(2 * row_bytes, dtype=np.int32).reshape(2, -1).T.flatten().reshape(blocks.shape[1], -1)
    levels = places[:, 2 * HEAD_BYTES :]
    levels[:] = levels.reshape(len(order), -1)[order].reshape(levels.shape)
    places[:, 1::2] += 2 * row_bytes
    scratch = np.empty(4 * row_bytes, np.uint8)
    addresses = places.ctypes.data, scratch.ctypes.data
    get_kernel("gather_nibbles").run_alone(blocks.ctypes.data, len(blocks), row_bytes, *addresses)


def _turn_band(recipe: Turned, levels: Bytes, heads: Bytes, rows: range, band: Bytes) -> None:
    """`band` is some blocks of each of the `rows`. The other arrays have those blocks of all the matrix's rows."""
    _, count, block_bytes = band.shape
    width, step, flip = heads.shape[1], 8 if recipe.is_awq else 1, 0x80808080 if recipe.bits == 8 else 0
    source, first_head, target = levels.ctypes.data, heads[0, rows.start].ctypes.data, band.ctypes.data
    if recipe.is_awq:  # after this, a word has neighbouring columns, and a stored row has each eighth of the model's
        get_kernel("turn_nibbles").run_alone(source, count * recipe.format.block, width // 2)
    for row, place in enumerate(AWQ_PLACES[:step]):
        words, row_bytes = source + 4 * (place * width + rows.start) // step, band.strides[0]
        places = words, first_head + row * HEAD_BYTES, width, target + row * row_bytes, step * row_bytes
        get_kernel("turn_words").run_alone(*places, step, len(rows) // step, count, block_bytes, flip)
