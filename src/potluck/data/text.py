"""Reading text that users saved: UTF-8, or marked UTF-16 or UTF-32, with any line endings."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from potluck.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_KEEP_FOR_CHECK = "potluck.keep"  # bytes that cannot be decoded become a lone surrogate, which `checked` finds
codecs.register_error(_KEEP_FOR_CHECK, lambda error: ("\udcff", error.end))


def decode_text(data: bytes, source: str, first_line: int = 1) -> str:
    """Final line endings are dropped."""
    with _as_text(io.BufferedReader(io.BytesIO(data))) as file:
        return checked(file.read(), source, first_line).rstrip("\n")


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Pass what is read through `checked`, so that one bad line can be told from a bad file."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    with file, _as_text(file) as text:
        yield text


def checked(text: str, source: str, first_line: int = 1) -> str:
    if "\0" in text:
        raise UsageError(
            f"{source} holds zero bytes, so it is not text, or is UTF-16 without a mark. Save it as UTF-8."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UsageError(f"{source} is not UTF-8 text, or is damaged (see line {line}). Save it as UTF-8.") from error
    return text


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    start = file.peek(4)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
    return io.TextIOWrapper(file, encoding, errors=_KEEP_FOR_CHECK)
