"""The rows of JSON Lines, or of a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, Self, TextIO

from potluck.data.rows import Reading, Row, plain
from potluck.data.text import checked, lines
from potluck.errors import UsageError

MAX_DEPTH = 100
_TOO_DEEP = f"it is nested too deeply: the limit is {MAX_DEPTH} levels."
_GAP = re.compile(r"[\s,\ufeff]*")
_CUT_NUMBER = re.compile(r"[-+.eE]{0,2}\Z")  # what may follow the part of a number that has been read
_CHUNK_CHARACTERS = 1 << 16


class _Written(float):
    """A number that, taken for text, is as it was written: 1.50, and not 1.5."""

    text: str

    @classmethod
    def of(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(parse_float=_Written.of, strict=False)


def parse_json(text: str) -> Any:
    try:
        return _shallow(_DECODER.decode(text))
    except RecursionError as error:
        raise UsageError(_TOO_DEEP) from error
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"it is not valid JSON ({_reason(error)}).") from error


def json_rows(file: TextIO, head: str, source: str, named_json: bool, reading: Reading) -> Iterator[Row]:
    """The name hardly decides: an array is often saved as .jsonl, and lines as .json."""
    first, _, rest = (part.strip() for part in head.lstrip().partition("\n"))
    in_array = first.startswith("[") and (first in ("[", "[{") or not rest.startswith("[") or first.startswith("[["))
    spread = in_array or first == "{" or (named_json and rest and not rest.startswith("{"))
    if spread and not (rest and _is_whole(first)):
        rows = _values(file, source, in_array, reading.most_characters)
    else:
        rows = _lines(file, source, reading.most_characters)
    for place, row in rows:
        if items := _wrapped(row, reading):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(items, 1))
        else:
            yield place, row


def _is_whole(line: str) -> bool:
    try:
        parse_json(line)
    except UsageError:
        return False
    return True


def _wrapped(row: Any, reading: Reading) -> list[Any]:
    """The rows of an object such as {"data": [...]}."""
    if not isinstance(row, dict):
        return []
    lists = {name: one for name, one in row.items() if isinstance(one, list) and one}
    if set(reading.used(row)) - {name for name in lists if plain(name) == "prompts"}:
        return []
    tables = [one for name, one in lists.items() if isinstance(one[0], dict) or plain(name) in ("prompts", "texts")]
    if len(tables) != 1:
        return []
    return tables[0] if not isinstance(item := tables[0][0], dict) or _is_row(item, reading) else []


def _is_row(item: dict[str, Any], reading: Reading) -> bool:
    return bool(reading.used(item)) and not {"role", "from", "speaker"} & set(map(plain, item))


def _lines(file: TextIO, source: str, most_characters: int) -> Iterator[Row]:
    for number, line in lines(file, source, most_characters):
        try:
            yield f"line {number}", line if isinstance(line, UsageError) else parse_json(line)
        except UsageError as error:
            yield f"line {number}", error


def _values(file: TextIO, source: str, in_array: bool, most_characters: int) -> Iterator[Row]:
    """The items of an array, or values that follow each other. After a fault there is no telling where one starts."""
    text, line, ended, opened = "", 1, False, not in_array
    while True:
        gap = _GAP.match(text).end()  # type: ignore[union-attr]
        text, line = text[gap:], line + text.count("\n", 0, gap)
        if text and in_array and text[0] == ("]" if opened else "["):
            text, opened = text[1:], not opened
            continue
        if ended and not text and opened != in_array:
            return
        fault = None
        try:
            value, end = _DECODER.raw_decode(text)
        except RecursionError as error:
            raise UsageError(f"{source}, line {line}: {_TOO_DEEP}") from error
        except ValueError as error:
            fault, end = error, len(text)
        if not ended and end <= most_characters and (fault or _CUT_NUMBER.match(text, end)):
            more = file.read(max(_CHUNK_CHARACTERS, min(len(text), most_characters - len(text))))
            text, ended = text + more, not more
            continue
        limit = f"a row longer than the limit of {most_characters:,} characters"
        if fault:
            where = f"line {line + getattr(fault, 'lineno', 1) - 1}: {_reason(fault) if text else 'it ends too early'}"
            otherwise = "" if ended else f", or has {limit}"
            raise UsageError(f"{source} is not valid JSON ({where}){otherwise}. Mend it.") from fault
        if end > most_characters:
            raise UsageError(f"{source} has {limit}, at line {line}. Shorten it.")
        try:
            checked(text[:end], "it", line)
            _shallow(value)
        except UsageError as error:
            value = error
        yield f"line {line}", value
        text, line = text[end:], line + text.count("\n", 0, end)


def _reason(error: ValueError) -> str:
    return getattr(error, "msg", "a number has too many digits")


def _shallow(value: Any) -> Any:
    """Chat templates walk a message by recursion."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [one for one in level if isinstance(one, list | dict)]):
            return value
        level = [child for one in level for child in (one.values() if isinstance(one, dict) else one)]
    raise UsageError(_TOO_DEEP)
