"""The tensors that make up one quantised matrix, and checks of their shapes."""

import math
from dataclasses import replace

from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import UnsupportedError
from potluck.formats import AFFINE_FORMATS, Format

Tensors = dict[str, StoredTensor]
BYTE, E4M3, E8M0 = DTYPES["U8"], DTYPES["F8_E4M3"], DTYPES["F8_E8M0"]


def flat(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, shape=(math.prod(tensor.shape),))


def as_rows(tensor: StoredTensor) -> StoredTensor:
    """In two dimensions, with stacked experts one below another."""
    return replace(tensor, shape=(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))


def as_byte_rows(tensor: StoredTensor) -> StoredTensor:
    rows = math.prod(tensor.shape[:-1])
    return replace(tensor, shape=(rows, tensor.size_bytes // rows), format=BYTE)


def require(condition: bool) -> None:
    if not condition:
        raise ValueError


def check_blocks(name: str, columns: int, span: int) -> None:
    if columns % 32 or span % 32:
        raise UnsupportedError(f"{name} has rows of {columns} and a scale for each {span}: both must divide by 32.")


def affine_format(name: str, bits: int, columns: int, group: int) -> Format:
    """The one with the longest blocks, of which a group is a whole number."""
    check_blocks(name, columns, group)
    return next(one for one in AFFINE_FORMATS[4 if bits <= 4 else 8] if not math.gcd(columns, group) % one.block)
