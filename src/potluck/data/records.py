"""The rows of a dataset's files, one at a time: JSON Lines, JSON, CSV and Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from potluck.data.text import checked, lines, open_text
from potluck.errors import UsageError, first_line
from potluck.units import MIB

MAX_ROW_CHARACTERS = 8_000_000
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".txt", ".text", ".md")
_MEANT_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_ARCHIVES = {b"PK\x03\x04": "a workbook or a zip file. Save it as CSV", b"\x1f\x8b": "compressed. Unpack it"}
_GAP = re.compile(r"[\s,]*")
_CHUNK_CHARACTERS = 1 << 16
_TITLE_LINES = 10

Row = tuple[str, Any]  # its place in the file, and its value or the UsageError that says what is wrong with it


def read_rows(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Row] | None:
    """None for plain text."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    if start == b"PAR1" or path.suffix.lower() == ".parquet":
        return _parquet(path)
    for mark, advice in _ARCHIVES.items():
        if start.startswith(mark):
            raise UsageError(f"{path} is {advice}.")
    with open_text(path) as text:
        head = text.read(_CHUNK_CHARACTERS)
    if "\0" in head:
        checked(head, str(path))
    if path.suffix.lower() in _JSON or _MEANT_AS_JSON.match(head):
        return _json(path, head)
    return _table(path, head, is_header) if path.suffix.lower() in _TABLES else None


def _json(path: Path, head: str) -> Iterator[Row]:
    """The name does not decide: an array is often saved as .jsonl, and lines as .json."""
    first, _, rest = head.lstrip().partition("\n")
    spread = first.strip() in ("{", "[", "[{")
    in_array = first.startswith("[") and (spread or not rest.lstrip().startswith("["))
    with open_text(path) as file:
        if (
            in_array
            or spread
            or (path.suffix.lower() == ".json" and rest.strip() and not rest.lstrip().startswith("{"))
        ):
            yield from _values(file, path, in_array)
            return
        for number, line in lines(file, MAX_ROW_CHARACTERS):
            try:
                yield f"line {number}", line if isinstance(line, UsageError) else json.loads(line)
            except (ValueError, RecursionError) as error:
                yield f"line {number}", UsageError(f"it is not valid JSON ({getattr(error, 'msg', 'too large')}).")


def _values(file: TextIO, path: Path, in_array: bool) -> Iterator[Row]:
    """The items of an array, or values that follow each other. After a fault there is no telling where one starts."""
    decoder, text, line, ended, opened = json.JSONDecoder(), "", 1, False, not in_array
    while True:
        gap = _GAP.match(text).end()  # type: ignore[union-attr]
        text, line = text[gap:], line + text.count("\n", 0, gap)
        if text and in_array and text[0] == ("]" if opened else "["):
            text, opened = text[1:], not opened
            continue
        if ended and not text and opened != in_array:
            return
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError) as error:
            if not ended and len(text) <= MAX_ROW_CHARACTERS:
                more = file.read(max(_CHUNK_CHARACTERS, len(text)))
                text, ended = text + more, not more
                continue
            where = f"line {line + getattr(error, 'lineno', 1) - 1}"
            limit = "" if ended else f", or has a row of more than {MAX_ROW_CHARACTERS:,} characters"
            reason = getattr(error, "msg", "nested too deeply") if text else "it ends too early"
            raise UsageError(f"{path} is not valid JSON ({where}: {reason}){limit}. Mend it.") from error
        try:
            checked(text[:end], "it", line)
        except UsageError as error:
            value = error
        yield f"line {line}", value
        text, line = text[end:], line + text.count("\n", 0, end)


def _table(path: Path, head: str, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    starts = [(number, line) for number, line in enumerate(head.split("\n")[:_TITLE_LINES]) if line.strip(" ,;\t")]
    options = [(number, mark, next(csv.reader([line], delimiter=mark))) for number, line in starts for mark in ",;\t|"]
    if not options:
        return
    fitting = [option for option in options if is_header(option[2])]
    first = (fitting or options)[0][0]
    skipped, mark, header = max((one for one in fitting or options if one[0] == first), key=lambda one: len(one[2]))
    named = [name.strip().lower() for name in header if name.strip()]
    if twice := [name for name in named if named.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    with open_text(path) as file:
        source = itertools.islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), skipped + 1, None)
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # as in "a, b"
        reader = csv.reader(source, delimiter=mark, skipinitialspace=spaced, strict=True)
        while True:
            number = skipped + reader.line_num + 2
            try:
                if (cells := next(reader, None)) is None:
                    return
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise UsageError(
                        f"it has {len(cells)} cells for {len(header)} columns. Quote text that holds {mark!r}."
                    )
                if checked("".join(cells), "it", number).strip():
                    yield f"line {number}", dict(itertools.zip_longest(header, cells[: len(header)]))
            except csv.Error as error:
                if (last := skipped + reader.line_num + 1) > number or "field limit" in str(error):
                    raise UsageError(
                        f"{path}, line {number}: a quote is not closed by line {last}, or a cell is longer than the "
                        f"limit of {MAX_ROW_CHARACTERS:,} characters. Mend it."
                    ) from error
                yield (
                    f"line {number}",
                    UsageError('it has text after a closing quote. Quote the cell, and write " as "".'),
                )
            except UsageError as error:
                yield f"line {number}", error


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=64, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path} is not a readable Parquet file: {first_line(error)}.") from error
    finally:
        pyarrow.default_memory_pool().release_unused()
