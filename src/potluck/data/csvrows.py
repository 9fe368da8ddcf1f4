"""The rows of a CSV file, one at a time, whichever mark parts its cells."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from potluck.data.headers import TITLE_LINES, Header, find_header
from potluck.data.rows import Reading, Row
from potluck.data.text import checked
from potluck.errors import UsageError

_MARKS = ",;\t|"
_NO_MARK = "\x1f"  # for one column, in which spreadsheets that part cells with semicolons leave commas unquoted
_FENCE = "```"  # ends a table that was copied from a chat
_SHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
_SURELY_NAMES = re.compile(r'[\w" -]*(\t[\w" -]*)+|[\w"]*([,;][\w"]+)+')


def starts_with_header(head: str, reading: Reading) -> bool:
    """For a file whose name does not say that it is a table. Prose must not pass."""
    first = head.lstrip("\n").partition("\n")[0]
    if not _SURELY_NAMES.fullmatch(first):
        return False
    line = _split(1, first, reading)[0]
    return line.width > 1 and bool(reading.used(line.names))


def csv_rows(file: TextIO, head: str, source: str, reading: Reading) -> Iterator[Row]:
    most = reading.most_characters
    csv.field_size_limit(max(csv.field_size_limit(), most + 1))
    if not (starts := list(itertools.islice(_starts(head, reading), TITLE_LINES))):
        if not any(line.strip(f' "\n{_MARKS}') for line in iter(lambda: file.readline(most), "")):
            return
        raise UsageError(f"{source} has no header near its start. Remove the blank lines.")
    header = find_header([line for line, _ in starts], source, reading)
    mark = next(mark for line, mark in starts if line is header)
    names = list(header.names)
    while len(names) > 1 and not names[-1].strip():  # so that text which spills into such a column is noticed
        names.pop()
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # as in "a, b"
    used, feed = reading.used(names), _Feed(file, source, most)
    for _ in range(header.number):
        feed.start_row()
        next(feed, None)
    reader = csv.reader(feed, delimiter=mark, skipinitialspace=spaced, strict=True)
    while True:
        number = feed.start_row()
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if feed.line > number:
                raise UsageError(
                    f"{source}, line {number}: a quote is not closed by line {feed.line}. Mend it."
                ) from error
            problem = 'it has a quote that is not closed, or text after one. Quote the cell, and write " as "".'
            yield f"line {number}", UsageError(problem)
            continue
        try:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UsageError(f"it has {len(cells)} cells for {len(names)} columns. Quote text that holds {mark!r}.")
            if checked("".join(cells), "it", number).strip() not in ("", _FENCE) and not header.is_repeated(cells):
                row = dict(itertools.zip_longest(names, cells[: len(names)]))
                if broken := next((name for name in used if row[name] in _SHEET_ERRORS), None):
                    raise UsageError(f"its column {broken[:40]!r} holds the error {row[broken]}. Mend it.")
                yield f"line {number}", row
        except UsageError as error:
            yield f"line {number}", error


def _starts(head: str, reading: Reading) -> Iterator[tuple[Header, str]]:
    """The lines that may be the header. After one that would do, a cell of several lines is data."""
    found = False
    for number, line in enumerate(head.split("\n"), 1):
        if found and line.count('"') % 2:
            return
        if line.strip(f' "{_MARKS}'):
            header, mark = _split(number, line, reading)
            found = found or bool(reading.used(header.names))
            yield header, mark


def _split(number: int, line: str, reading: Reading) -> tuple[Header, str]:
    """The line as a header, with the mark that makes the best one."""
    line = line[: csv.field_size_limit()]
    options = [(Header(number, next(csv.reader([line], delimiter=mark))), mark) for mark in _MARKS if mark in line]
    return max(
        options or [(Header(number, next(csv.reader([line], delimiter=_NO_MARK))), _NO_MARK)],
        key=lambda one: (bool(reading.used(one[0].names)), len(one[0].names)),
    )


class _Feed(Iterator[str]):
    """Lines for the csv module, which limits a cell's length but not a row's."""

    def __init__(self, file: TextIO, source: str, most_characters: int) -> None:
        self.line = 0
        self._file, self._source, self._most = file, source, most_characters
        self._first = self._characters = 0

    def start_row(self) -> int:
        self._first, self._characters = self.line + 1, 0
        return self._first

    def __next__(self) -> str:
        if not (line := self._file.readline(self._most + 1)):
            raise StopIteration
        self.line, self._characters = self.line + 1, self._characters + len(line)
        if self._characters - line.endswith("\n") > self._most:
            raise UsageError(
                f"{self._source}, line {self._first}: the row is longer than the limit of {self._most:,} characters, "
                "or has a quote that is not closed. Mend it."
            )
        return line
