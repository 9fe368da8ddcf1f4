"""A GGUF file's header. The `gguf` package's reader maps the whole file, takes seconds, and has no limits."""

import hashlib
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from potluck.checkpoint.tensors import MAX_TENSORS, Read, StoredTensor, check_not_a_pointer, check_size
from potluck.errors import UnsupportedError, UsageError
from potluck.formats import FLOAT_FORMATS, Format
from potluck.units import KIB, MIB, format_size, round_up

MAX_HEADER_BYTES = 64 * MIB
MAX_FIELDS, MAX_ITEMS, MAX_NESTING = 10_000, 2_000_000, 4
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOATS = dict(zip((0, 1, 30), FLOAT_FORMATS, strict=True))
_STRING, _ARRAY = 8, 9
INT32, EXPERT_NUMBERS = Format("int32", 4), "ffn_gate_tid2eid"  # the one tensor of integers
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Items:
    """An array, left as bytes: a vocabulary would take many times the room as objects."""

    kind: int
    count: int
    data: memoryview

    def values(self) -> list[Any]:
        if self.kind in _NUMBERS:
            return list(struct.unpack(f"<{self.count}{_NUMBERS[self.kind]}", self.data))
        texts, end = [], 0
        for _ in range(self.count if self.kind == _STRING else 0):
            start, end = end + 8, end + 8 + _LENGTH.unpack_from(self.data, end)[0]
            texts.append(str(self.data[start:end], "utf-8", "replace"))
        return texts


@dataclass(frozen=True)
class Header:
    fields: dict[str, Any]
    tensors: list[StoredTensor]
    digest: str


def read_header(path: Path, file_bytes: int, read: Read) -> Header:
    cursor = _Cursor(path, file_bytes, read)
    start = cursor.take(8)
    check_not_a_pointer(path, start)
    if start[:4] != b"GGUF":
        raise cursor.damaged("it does not start like one")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        kind = "big-endian" if not version & 0xFFFF else f"of version {version}"
        raise UnsupportedError(f"{path} is {kind}, and potluck reads little-endian GGUF of versions 2 and 3.")
    tensor_count = cursor.count(MAX_TENSORS, "tensors")
    field_count = cursor.count(MAX_FIELDS, "settings")
    fields = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(field_count)}
    tensors = [_entry(cursor, path) for _ in range(tensor_count)]
    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise cursor.damaged("its alignment makes no sense")
    tensors = [replace(one, offset=round_up(cursor.at, alignment) + one.offset) for one in tensors]
    check_size(path, file_bytes, max((one.offset + one.size_bytes for one in tensors), default=0))
    return Header(fields, tensors, hashlib.sha256(memoryview(cursor.data)[: cursor.at]).hexdigest())


def _entry(cursor: "_Cursor", path: Path) -> StoredTensor:
    name, axes = cursor.text(), cursor.number("I")
    shape = tuple(cursor.number("Q") for _ in range(axes if axes <= 4 else 0))[::-1]
    kind, offset = cursor.number("I"), cursor.number("Q")
    if not shape or 0 in shape or shape[-1] % (format := _format(kind, name, path)).block:
        raise cursor.damaged(f"its entry for {name[:200]!r} makes no sense")
    return StoredTensor(name, shape, format, path, offset)


def _format(kind: int, name: str, path: Path) -> Format:
    import gguf

    if kind in _FLOATS:
        return _FLOATS[kind]
    if kind == gguf.GGMLQuantizationType.I32 and EXPERT_NUMBERS in name:
        return INT32
    known = next((one for one in gguf.GGML_QUANT_SIZES if one == kind), None)
    if known is None or known not in gguf.quants._type_traits:
        raise UnsupportedError(
            f"{path} stores {name[:200]} as {known.name if known else f'type {kind}'}, which the gguf package cannot "
            "expand. Upgrade that package, or use another file, such as Q4_K_M."
        )
    block, block_bytes = gguf.GGML_QUANT_SIZES[known]
    return Format(known.name.lower(), block_bytes, block)


class _Cursor:
    def __init__(self, path: Path, file_bytes: int, read: Read) -> None:
        self._path, self._file_bytes, self._read = path, file_bytes, read
        self.data, self.at = bytearray(), 0

    def damaged(self, reason: str) -> UsageError:
        return UsageError(f"{self._path} is not a valid GGUF file: {reason}. Download it again.")

    def skip(self, size: int) -> int:
        """Return where what was skipped starts."""
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            if self.at > MAX_HEADER_BYTES:
                raise self.damaged(f"its header claims more than the limit of {format_size(MAX_HEADER_BYTES)}")
            check_size(self._path, self._file_bytes, self.at)
            end = min(self._file_bytes, max(self.at, len(self.data) * 3 // 2, 256 * KIB))
            self.data += self._read(len(self.data), end - len(self.data))
        return start

    def take(self, size: int) -> bytes:
        start = self.skip(size)
        return bytes(self.data[start : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(f"<{code}")))[0]

    def count(self, most: int, what: str) -> int:
        if (count := self.number("Q")) > most:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 1) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise self.damaged(f"a setting has the unknown type {kind}")
        if depth > MAX_NESTING:
            raise self.damaged(f"its arrays are nested past the limit of {MAX_NESTING}")
        kind, count = self.number("I"), self.count(MAX_ITEMS, "items in a list")
        start = self.at
        if kind in _NUMBERS:
            self.skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        elif kind == _STRING:
            for _ in range(count):
                self.skip(_LENGTH.unpack_from(self.data, self.skip(8))[0])
        else:
            for _ in range(count):
                self.value(kind, depth + 1)
        return Items(kind, count, memoryview(self.data[start : self.at]))
