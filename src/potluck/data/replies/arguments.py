"""Reading a call's arguments in the notations that are not JSON."""

import ast
import json
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

from potluck.data.replies.cursor import Cursor, MismatchError
from potluck.data.replies.formats import Quoted, Tagged

Schema = Mapping[str, Any]

_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # which templates write for JSON's
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')


def read_tagged(cursor: Cursor, tags: Tagged, closing: str, schema: Schema) -> dict[str, Any]:
    """The arguments up to `closing`. Only the tool's `schema` tells the number 1 from the string "1"."""
    arguments = {}
    while cursor.take(tags.before_key):
        key = cursor.before(tags.after_key[0]).strip()
        is_json = tags.after_json_key is not None and cursor.take(tags.after_json_key)
        if not is_json:
            cursor.expect(tags.after_key)
        text = _tagged_text(cursor, tags, closing)
        if tags.after_json_key:
            arguments[key] = _literal(text) if is_json else text
        else:
            arguments[key] = _typed(text, _allowed_types(_child(_child(schema, "properties"), key), schema))
    return arguments


def read_quoted(cursor: Cursor, notation: Quoted, closing: str) -> Any:
    """The arguments up to `closing`."""
    if not cursor.sees("{"):
        raise MismatchError
    quote, as_json = notation.quote, ""
    while True:
        bare = _BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", cursor.before(quote, closing))
        as_json += re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", bare)
        if not cursor.take(quote):
            return _literal(as_json)
        as_json += json.dumps(cursor.before(quote))
        cursor.expect(quote)


def _tagged_text(cursor: Cursor, tags: Tagged, closing: str) -> str:
    """A value may hold its own closing tag, so it ends only where the next argument or the call's end follows."""
    start, end_tag = cursor.at, tags.after_value.strip()
    while True:
        cursor.before(end_tag)
        text = cursor.text[start : cursor.at]
        cursor.expect(end_tag)
        if cursor.sees(tags.before_key) or cursor.sees(closing.split()[0]):
            break
    if tags.after_key.endswith("\n"):
        return text.removeprefix("\n").removesuffix("\n")
    return text


def _typed(text: str, allowed: set[str]) -> Any:
    if allowed and "string" not in allowed:
        return _literal(text)
    try:
        value = _literal(text)
    except MismatchError:
        return text
    is_allowed = not allowed or allowed & _TYPES.get(type(value), set())
    return value if is_allowed and not isinstance(value, str) else text


def _literal(text: str) -> Any:
    """JSON, or else what a template makes of a value when it prints it as Python does."""
    text = text.strip()
    try:
        if text in _PYTHON_WORDS:
            return _PYTHON_WORDS[text]
        try:
            return json.loads(text, parse_constant=_refuse)
        except json.JSONDecodeError:
            if not text.startswith(("[", "{")):
                raise
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise MismatchError from error


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _allowed_types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names, if it names any."""
    types: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping):
            continue
        stated = schema.get("type")
        types |= {name for name in _as_list(stated) or [stated] if isinstance(name, str)}
        if stated and schema.get("nullable"):
            types.add("null")
        for value in [schema["const"]] if "const" in schema else _as_list(schema.get("enum")):
            types |= _TYPES.get(type(value), set())
        waiting += [other for key in ("anyOf", "oneOf", "allOf") for other in _as_list(schema.get(key))]
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            waiting.append(reduce(_child, reference.split("/")[1:], root))
    return types


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
