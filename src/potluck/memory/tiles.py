"""Matrices as tiles of rows, and the order in which tiles become resident."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from potluck.checkpoint.tensors import StoredTensor
from potluck.memory.buffers import ALIGNMENT, span_bytes
from potluck.units import round_up


@dataclass(frozen=True, eq=False, slots=True)
class Tile:
    stored: StoredTensor
    first: int  # row of its matrix
    span_bytes: int  # the memory that reading it takes


@dataclass(frozen=True, eq=False, slots=True)
class Matrix:
    """A paged weight. A `sparse` one, such as an expert, is used by some passes only."""

    rows: int
    columns: int
    tiles: tuple[Tile, ...]
    sparse: bool = False


def cut(parts: Sequence[StoredTensor], tile_bytes: int, sparse: bool = False, whole_pages: bool = False) -> Matrix:
    """The matrix made of `parts`, one below another, in nearly equal tiles of at most `tile_bytes` (or one row).

    With `whole_pages` no two tiles of an aligned part share a page, so each can be written alone.
    """
    tiles, top = [], 0
    for part in parts:
        rows = part.shape[0]
        row_bytes = part.size_bytes // rows
        multiple = ALIGNMENT // math.gcd(row_bytes, ALIGNMENT) if whole_pages else 1
        count = -(-rows // (max(1, tile_bytes // row_bytes // multiple) * multiple))
        step = round_up(-(-rows // count), multiple)
        for first in range(0, rows, step):
            stored = part.rows(first, min(step, rows - first))
            tiles.append(Tile(stored, top + first, span_bytes(stored.offset, stored.size_bytes)))
        top += rows
    return Matrix(top, parts[0].shape[1], tuple(tiles), sparse)


def residency_order(matrices: Iterable[Matrix]) -> list[Tile]:
    """All tiles, so that every prefix is spread evenly over a pass, and the disk has work throughout it.

    Dense tiles come first: keeping one saves a read in every pass.
    """
    dense: list[Tile] = []
    sparse: list[Tile] = []
    for matrix in matrices:
        (sparse if matrix.sparse else dense).extend(matrix.tiles)
    return _spread(dense) + _spread(sparse)


def _spread(tiles: list[Tile]) -> list[Tile]:
    golden = (5**0.5 - 1) / 2  # its multiples fall more evenly round a circle than any other number's
    spread = [tiles[index] for index in sorted(range(len(tiles)), key=lambda index: index * golden % 1)]
    small = max((tile.span_bytes for tile in tiles), default=0) // 16  # a poor use of a read, and cheap to keep
    return sorted(spread, key=lambda tile: tile.span_bytes > small)
