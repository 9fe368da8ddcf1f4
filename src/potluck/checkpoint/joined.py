"""A tensor whose rows lie in several places, and may have several formats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from potluck.checkpoint.tensors import StoredTensor


@dataclass(frozen=True)
class Joined(StoredTensor):
    """Its rows (along its last dimension) are those of the 2-D `parts`, in order. Only the parts can be read."""

    parts: tuple[StoredTensor, ...] = ()

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    def extents(self) -> list[StoredTensor]:
        return [extent for part in self.parts for extent in part.extents()]


def join(shape: tuple[int, ...], pieces: Iterable[StoredTensor]) -> Joined:
    columns = shape[-1] if len(shape) > 1 else 1
    parts = tuple(replace(piece, shape=(math.prod(piece.shape) // columns, columns)) for piece in pieces)
    return Joined(parts[0].name, shape, parts[0].format, parts[0].path, parts[0].offset, parts=parts)
