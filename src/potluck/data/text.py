"""Reading text that users saved: UTF-8, or marked UTF-16 or UTF-32, with any line endings."""

import codecs
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from potluck.errors import UsageError

PIECE_CHARACTERS = 4096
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


def pieces(file: TextIO, source: str) -> Iterator[str]:
    line = 1
    while piece := file.read(PIECE_CHARACTERS):
        yield checked(piece, source, line)
        line += piece.count("\n")


def lines(file: TextIO, most_characters: int) -> Iterator[tuple[int, str | UsageError]]:
    """Each line that is not blank, with its number. In place of a bad one comes the error that says why."""
    for number in itertools.count(1):
        line = rest = file.readline(most_characters + 1)
        if not line:
            return
        if len(line.rstrip("\n")) > most_characters:
            while rest and not rest.endswith("\n"):
                rest = file.readline(most_characters)
            yield number, UsageError(f"it is longer than the limit of {most_characters:,} characters.")
        elif line.strip():
            try:
                yield number, checked(line.rstrip("\n"), "it", number)
            except UsageError as error:
                yield number, error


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
