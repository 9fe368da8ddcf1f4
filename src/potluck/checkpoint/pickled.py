"""Index the tensors of a `pytorch_model.bin`. Its pickle is read as data: nothing in it is imported or called."""

import io
import math
import pickletools
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from potluck.checkpoint.safetensors import DTYPES
from potluck.checkpoint.tensors import MAX_TENSORS, StoredTensor, check_not_a_pointer, check_size
from potluck.errors import UnsupportedError, UsageError, first_line
from potluck.formats import Format
from potluck.units import MIB

MAX_PICKLE_BYTES = 16 * MIB
_MOST_STEPS = 2_000_000  # a tensor takes about 30
_KINDS = {"Float": "F32", "Half": "F16", "BFloat16": "BF16", "Double": "F64", "Long": "I64", "Int": "I32"}
_KINDS |= {"Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_STORAGES = {f"torch {kind}Storage": DTYPES[dtype] for kind, dtype in _KINDS.items()}
_DICT, _TENSOR = "collections OrderedDict", "torch._utils _rebuild_tensor_v2"
_PARAMETER = "torch._utils _rebuild_parameter"
_LITERALS = ("BININT", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class _Name:
    text: str


@dataclass(frozen=True)
class _View:
    format: Format
    storage: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def index_pickled(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
            check_not_a_pointer(path, start)
            views, storages = _zipped(file, path) if start.startswith(b"PK") else _legacy(file, path)
        tensors = [_place(path, name, view, *storages[view.storage]) for name, view in views.items()]
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check that the whole model is there.") from error
    except Exception as error:  # bytes that are no pickle or zip file fail in many ways
        raise UsageError(
            f"{path} is truncated, or is not a PyTorch checkpoint: {first_line(error)}. Download it again."
        ) from error
    check_size(path, path.stat().st_size, max((one.offset + one.size_bytes for one in tensors), default=0))
    return tensors


def _zipped(file: IO[bytes], path: Path) -> tuple[dict[str, _View], dict[str, tuple[int, int]]]:
    """The tensors, and the offset and size of each storage."""
    file.seek(max(0, path.stat().st_size - 22))
    if (end := file.read(22)).startswith(b"PK\5\6") and struct.unpack("<I", end[12:16])[0] > MAX_PICKLE_BYTES:
        raise ValueError("its list of contents is past the limit")
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise UnsupportedError(f"{path} was zipped again with compression. Save it with torch or as safetensors.")
        with archive.open(entries["data.pkl"]) as pickle:
            views = _views(_evaluate(io.BytesIO(pickle.read(MAX_PICKLE_BYTES)), path))
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(6) != b"little":
            raise UnsupportedError(f"{path} was saved on a big-endian machine.")
    storages = {}
    for key in {view.storage for view in views.values()}:
        entry = entries[f"data/{key}"]
        file.seek(entry.header_offset + 26)
        storages[key] = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), entry.file_size
    return views, storages


def _legacy(file: IO[bytes], path: Path) -> tuple[dict[str, _View], dict[str, tuple[int, int]]]:
    """The format before torch 1.6: five pickles, and then each storage after its length."""
    file.seek(0)
    start = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    _, _, _, state, keys = (_evaluate(start, path) for _ in range(5))
    views, storages, offset = _views(state), {}, start.tell()
    formats = {view.storage: view.format for view in views.values()}
    for key in keys:
        file.seek(offset)
        storages[key] = offset + 8, formats[key].size_bytes(int.from_bytes(file.read(8), "little"))
        offset = sum(storages[key])
    return views, storages


def _views(state: Any) -> dict[str, _View]:
    views = {name: view for name, view in state.items() if isinstance(view, _View)}
    if not 0 < len(views) <= MAX_TENSORS:
        raise ValueError(f"it has {len(views):,} tensors, and must have from 1 to {MAX_TENSORS:,}")
    return views


def _place(path: Path, name: str, view: _View, offset: int, size_bytes: int) -> StoredTensor:
    shape = view.shape
    if len(shape) > 16 or not all(type(number) is int and number >= 0 for number in (view.first, *shape)):
        raise ValueError(f"its entry for {name} makes no sense")
    if any(size > 1 and view.strides[axis] != math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
        raise UnsupportedError(
            f"{path} stores {name} transposed or strided, so it cannot be read in place. "
            "Load the model with transformers and save it again."
        )
    if view.format.size_bytes(view.first + math.prod(shape)) > size_bytes:
        raise ValueError(f"{name} lies outside its storage")
    return StoredTensor(name, shape, view.format, path, offset + view.format.size_bytes(view.first))


def _evaluate(pickle: IO[bytes], path: Path) -> Any:
    """The plain data in one pickle."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    for count, (opcode, argument, _) in enumerate(pickletools.genops(pickle)):
        code = opcode.name
        if count > _MOST_STEPS:
            raise ValueError("its pickle is past the limit")
        if code.startswith(_LITERALS) or code in _CONSTANTS:
            stack.append(_CONSTANTS.get(code, argument))
        elif code in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif code == "MARK":
            marks.append(len(stack))
        elif code in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if code == "EMPTY_DICT" else [])
        elif code.startswith("TUPLE"):
            stack.append(tuple(take(marks.pop() if code == "TUPLE" else -int(code[-1]))))
        elif code.startswith("APPEND"):
            items = take(marks.pop() if code == "APPENDS" else -1)
            stack[-1].extend(items)
        elif code.startswith("SETITEM"):
            items = take(marks.pop() if code == "SETITEMS" else -2)
            stack[-1].update(pair for pair in zip(items[::2], items[1::2], strict=True) if isinstance(pair[0], str))
        elif code in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_name(argument or " ".join(take(-2)), path))
        elif code == "REDUCE":
            stack.append(_built(*take(-2)))
        elif code == "BUILD":
            stack.pop()
        elif code not in ("PROTO", "FRAME", "BINPERSID", "STOP"):
            raise ValueError(f"its pickle uses {code}")
    return stack.pop()


def _name(text: str, path: Path) -> _Name:
    if text not in (_DICT, _TENSOR, _PARAMETER, *_STORAGES):
        raise UnsupportedError(
            f"{path} holds more than plain tensors: its pickle asks for {text.replace(' ', '.')[:80]!r}. "
            "potluck runs no code from a pickle. Use a safetensors copy of the model."
        )
    return _Name(text)


def _built(function: _Name, arguments: tuple[Any, ...]) -> Any:
    if function.text != _TENSOR:
        return arguments[0] if function.text == _PARAMETER else {}
    (_, kind, key, *_), first, shape, strides = arguments[:4]
    if not isinstance(key, str):
        raise ValueError("a storage has no name")
    return _View(_STORAGES[kind.text], key, first, tuple(shape), tuple(strides))
