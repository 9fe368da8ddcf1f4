"""Reading and writing tool calls in a family's format. Only a whole call of a tool that was offered is a call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from potluck.data.replies.arguments import Schema, read_quoted, read_tagged
from potluck.data.replies.cursor import Cursor, MismatchError
from potluck.data.replies.formats import CallFormat, Quoted, Span, Tagged
from potluck.data.replies.parts import ToolCall

Schemas = Mapping[str, Schema]  # of the tools' parameters, by the tools' names

_FIRST_KEYS = ('"name"', '"arguments"', '"parameters"', '"type"', '"id"')


def read_calls(cursor: Cursor, format: CallFormat, tools: Schemas) -> list[ToolCall]:
    """Pass one call, or one section of them."""
    if format.around_json:
        return _read_objects(cursor, format.around_json, tools)
    cursor.expect(format.start)
    calls = [_read_call(cursor, format, tools)]
    while format.start and cursor.sees(format.before_name):
        calls.append(_read_call(cursor, format, tools))
    _close(cursor, format.end)
    return calls


def write_calls(calls: Sequence[ToolCall], format: CallFormat) -> str:
    """For a format whose arguments are JSON."""
    texts = (format.before_name + call.name + format.after_name + call.arguments for call in calls)
    return format.start + format.between.join(text + format.after_arguments for text in texts) + format.end


def checked_call(name: Any, arguments: Any, tools: Schemas) -> ToolCall:
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
        raise MismatchError
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape may stand for half a character
    except (ValueError, TypeError, RecursionError) as error:
        raise MismatchError from error
    return ToolCall(name, text)


def _read_call(cursor: Cursor, format: CallFormat, tools: Schemas) -> ToolCall:
    cursor.expect(format.before_name)
    name = cursor.one_of(tools)
    has_id = format.before_id and cursor.take(format.before_id)
    if has_id and not cursor.before(format.after_name).isalnum():
        raise MismatchError
    cursor.expect(format.after_name)
    closing = format.after_arguments
    match format.arguments:
        case Tagged() as tags:
            arguments = read_tagged(cursor, tags, closing, tools[name])
            first, _, closing = closing.partition("\n")
            cursor.expect(first)  # or else more arguments may have been cut off
        case Quoted() as notation:
            arguments = read_quoted(cursor, notation, closing)
        case None:
            arguments = cursor.json()
    _close(cursor, closing)
    return checked_call(name, arguments, tools)


def _read_objects(cursor: Cursor, around: Span, tools: Schemas) -> list[ToolCall]:
    cursor.expect(around.opening)
    ahead = Cursor(cursor.text, cursor.is_whole, cursor.at)  # so that an answer in JSON is not held back
    ahead.take("[")
    ahead.expect("{")
    ahead.one_of(_FIRST_KEYS)
    calls = _calls_in(cursor.json(), tools)
    while not around.closing and cursor.sees("; {"):  # as Llama joins them
        cursor.expect(";")
        calls += _calls_in(cursor.json(), tools)
    if not (around.opening or cursor.is_at_end()):
        raise MismatchError
    _close(cursor, around.closing)
    return calls


def _calls_in(value: Any, tools: Schemas) -> list[ToolCall]:
    calls = []
    for one in value if isinstance(value, list) else [value]:
        match one:
            case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
                calls.append(checked_call(name, arguments, tools))
            case _:
                raise MismatchError
    return calls


def _close(cursor: Cursor, closing: str) -> None:
    """A model may end its reply without closing its last call."""
    if not cursor.take(closing) and not cursor.is_at_end():
        raise MismatchError
