"""Index the tensors of safetensors files. The `safetensors` package maps whole files and hides the offsets."""

import json
from pathlib import Path
from typing import Any

from potluck.checkpoint.tensors import MAX_TENSORS, Read, StoredTensor, check_not_a_pointer, check_size
from potluck.errors import UnsupportedError, UsageError
from potluck.formats import BF16, F16, F32, Format
from potluck.units import MIB, format_size

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_JSON_BYTES = 32 * MIB

# Masks, counters and the parts of quantised weights are stored in the formats after the first three.
DTYPES = {
    "F32": F32,
    "F16": F16,
    "BF16": BF16,
    "F64": Format("float64", 8),
    "I64": Format("int64", 8),
    "I32": Format("int32", 4),
    "U32": Format("uint32", 4),
    "I16": Format("int16", 2),
    "I8": Format("int8", 1),
    "U8": Format("uint8", 1),
    "F8_E4M3": Format("float8_e4m3fn", 1),
    "F8_E8M0": Format("float8_e8m0fnu", 1),
    "BOOL": Format("bool", 1),
}


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a model's folder, in any of the encodings that editors save."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UsageError(f"{path} is larger than {format_size(MAX_JSON_BYTES)}, the limit for such a file.")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Mend it, or download the model again.") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold a JSON object. Mend it, or download the model again.")
    return value


def index_file(path: Path) -> list[StoredTensor]:
    return index_with_metadata(path)[0]


def index_with_metadata(path: Path, most_bytes: int = MAX_JSON_BYTES) -> tuple[list[StoredTensor], dict[str, str]]:
    try:
        with path.open("rb") as file:
            return index_header(path, path.stat().st_size, lambda _, size_bytes: file.read(size_bytes), most_bytes)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check that the whole model is there.") from error


def index_header(
    path: Path, file_bytes: int, read: Read, most_bytes: int = MAX_JSON_BYTES
) -> tuple[list[StoredTensor], dict[str, str]]:
    """A file's tensors and metadata. `read` is called for consecutive pieces, from the file's start."""
    start = read(0, 8)
    check_not_a_pointer(path, start)
    header_bytes = int.from_bytes(start, "little")
    if header_bytes > most_bytes:
        raise _damaged(path, f"its header claims more than the limit of {format_size(most_bytes)}")
    check_size(path, file_bytes, 8 + header_bytes)
    text = read(8, header_bytes)
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "its header is not JSON") from error
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object")
    if len(header) > MAX_TENSORS:
        raise _damaged(path, f"it has more than the limit of {MAX_TENSORS:,} tensors")
    tensors = [_entry(path, name, entry, 8 + header_bytes) for name, entry in header.items() if name != "__metadata__"]
    check_size(path, file_bytes, max((one.offset + one.size_bytes for one in tensors), default=0))
    metadata = header["__metadata__"] if isinstance(header.get("__metadata__"), dict) else {}
    return tensors, {key: value for key, value in metadata.items() if isinstance(value, str)}


def _entry(path: Path, name: str, entry: Any, data_offset: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if len(shape) <= 16 and all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end)
        ):
            if dtype not in DTYPES:
                raise UnsupportedError(
                    f"{path} stores {name} as {dtype[:20]}, which potluck cannot read. Use the original model."
                )
            tensor = StoredTensor(name, tuple(shape), DTYPES[dtype], path, data_offset + start)
            if tensor.size_bytes == end - start:
                return tensor
    raise _damaged(path, f"its entry for {name[:200]!r} makes no sense")


def _damaged(path: Path, reason: str) -> UsageError:
    return UsageError(f"{path} is not a valid safetensors file: {reason}. Download it again.")
