"""A file of prompts: one a line, or JSON Lines with `prompt` or `messages`."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from potluck.data.text import lines
from potluck.errors import UsageError

MAX_LINE_CHARACTERS = 2_000_000
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_MEANT_AS_JSON = re.compile(r"""\s*\{\s*("|'?(prompt|messages)'?\s*:)""", re.IGNORECASE)


def read_prompts(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """For each line that is not blank, its number and its prompt, or the UsageError that says what is wrong with it."""
    is_json = None
    for number, line in lines(file, MAX_LINE_CHARACTERS):
        if isinstance(line, UsageError):
            yield number, line
            continue
        if is_json is None:
            is_json = path.suffix.lower() in _JSON_SUFFIXES or bool(_MEANT_AS_JSON.match(line))
        try:
            yield number, _from_json(line) if is_json else line
        except UsageError as error:
            yield number, error


def _with_plain_role(message: Any) -> Any:
    """A template takes "User" for a role that it has never seen, and says nothing."""
    if isinstance(message, dict) and isinstance(role := message.get("role"), str):
        return message | {"role": unicodedata.normalize("NFKC", role).strip(" .").lower()}
    return message


def _from_json(line: str) -> Any:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"it is not valid JSON ({getattr(error, 'msg', 'too large')}). Put one object on each line."
        ) from error
    fields = (
        {key.strip().lower(): value for key, value in record.items() if value is not None}
        if isinstance(record, dict)
        else {}
    )
    match fields.get("prompt"), fields.get("messages"):
        case (str() | int() | float()) as prompt, None if str(prompt).strip() and not isinstance(prompt, bool):
            return str(prompt)
        case None, list(messages):
            return [_with_plain_role(message) for message in messages]
    raise UsageError('it should be an object with either a "prompt" that is text or a list of "messages".')
