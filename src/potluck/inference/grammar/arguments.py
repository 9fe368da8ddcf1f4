"""Rules for a call's arguments in the notations that are not JSON, where strings stand unescaped."""

import json
from collections.abc import Iterator
from typing import Any

import llguidance

from potluck.data.replies.formats import Quoted, Tagged
from potluck.data.schemas import Schema, resolve
from potluck.errors import UsageError
from potluck.inference.grammar.lark import ANY, Lark, not_starting, quote

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_UNIONS = 8  # inside one another
_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_.-]*/"
_JSON_STARTS = {"array": '"["', "object": '"{"', "number": "/[-0-9]/", "integer": "/[-0-9]/"}
_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": r"[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9A-F]{2})+(#[A-Za-z0-9._~/=&-]*)?",
}


class _Arguments:
    """`root` is a tool's parameters in plain form, and `name` says in errors whose they are."""

    def __init__(self, lark: Lark, root: Schema, name: str) -> None:
        self._lark, self._root, self._name = lark, root, name

    def _kinds(self, schema: Any, unions: int = 0) -> Iterator[Schema]:
        """A schema as a choice between schemas that each have one type. A constant has its own."""
        schema = resolve(schema, self._root)
        if isinstance(schema, bool):
            yield from self._kinds({}) if schema else ()
            return
        schema = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
        if schema.keys() == {"anyOf"} or (schema.keys() == {"allOf"} and len(schema["allOf"]) == 1):
            if unions == _MOST_UNIONS:
                raise self._refusal("anyOf")
            for branch in schema.get("anyOf") or schema.get("allOf") or ():
                yield from self._kinds(branch, unions + 1)
            return
        self._refuse_any(schema, "$ref", "anyOf", "oneOf", "allOf")
        stated = schema.get("type", _TYPES)
        for kind in [stated] if isinstance(stated, str) else stated:
            values = _constants(schema)
            if values is None:
                yield schema | {"type": kind}
            elif own := [value for value in values if _has_type(value, kind)]:
                yield {keyword: schema[keyword] for keyword in schema.keys() - {"const"}} | {"type": kind, "enum": own}

    def _members(self, schema: Schema) -> list[tuple[str | None, Any, bool]]:
        """An object's keys, each with its schema and whether it is required. If it lists none, None is any key."""
        self._refuse_any(schema, "patternProperties", "minProperties", "maxProperties", "enum")
        others, required = schema.get("additionalProperties", True), schema.get("required", ())
        listed = schema.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        members = [(key, value, key in required) for key, value in (listed or {None: others}).items()]
        return [(key, value, is_required) for key, value, is_required in members if value is not False or is_required]

    def _string(self, schema: Schema) -> str:
        """The lexer's pattern for the strings that a schema allows."""
        patterns = [ANY]
        if "enum" in schema:
            patterns.append(f"({' | '.join(map(quote, schema['enum']))})")
        if schema.keys() & {"minLength", "maxLength"}:
            patterns.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if pattern := schema.get("pattern"):
            start, end = "" if pattern.startswith("^") else ".*", "" if _ends_anchored(pattern) else ".*"
            inner = pattern.removeprefix("^").removesuffix("" if end else "$")
            patterns.append(f"/{llguidance.regex_to_lark(f'{start}({inner}){end}', 'dw')}/")
        if "format" in schema:
            if schema["format"] not in _FORMATS:
                raise self._refusal(f"the format {schema['format']!r}")
            patterns.append(f"/{llguidance.regex_to_lark(_FORMATS[schema['format']])}/")
        return " & ".join(patterns)

    def _json(self, kinds: list[Schema]) -> str:
        schema: Schema = {"anyOf": kinds}
        if '"$ref"' in json.dumps(schema):
            schema["$defs"] = self._root.get("$defs", {})
        return self._lark.json(schema)

    def _either(self, choices: list[str]) -> str:
        if not choices:
            raise UsageError(f"{self._name} has a part that no value satisfies.")
        return self._lark.either(choices)

    def _refuse_any(self, schema: Schema, *keywords: str) -> None:
        for keyword in keywords:
            if keyword in schema:
                raise self._refusal(keyword)

    def _refusal(self, what: str) -> UsageError:
        return UsageError(f"{self._name} uses {what} where this model's notation for calls cannot enforce it.")


class TaggedArguments(_Arguments):
    def rule(self, tags: Tagged) -> str:
        objects = [kind for kind in self._kinds(self._root) if kind["type"] == "object"]
        return self._either([" ".join(self._tags(tags, *member) for member in self._members(one)) for one in objects])

    def _tags(self, tags: Tagged, key: str | None, schema: Any, is_required: bool) -> str:
        lark, kinds = self._lark, list(self._kinds(schema))
        strings = [self._string(kind) for kind in kinds if kind["type"] == "string"]
        others = [kind for kind in kinds if kind["type"] != "string"]
        if tags.after_json_key is None and resolve(schema, self._root) in (True, {}):
            others = []  # any text is a value
        starts = dict.fromkeys(_JSON_STARTS[kind["type"]] for kind in others if kind["type"] in _JSON_STARTS)
        if tags.after_json_key is None and starts:  # only its start tells a string from JSON
            strings = [f"{string} & {not_starting('(' + ' | '.join(starts) + ')')}" for string in strings]

        def opening(after_key: str) -> str:
            if key is None:
                return f"{lark.literal(tags.before_key)} {_FREE_KEY} {lark.literal(after_key)}"
            return lark.literal(tags.before_key + key + after_key)

        choices = [f"{opening(tags.after_key)} {lark.until(string, tags.after_value)}" for string in strings]
        if others:
            value = f"{self._json(others)} {lark.literal(tags.after_value)}"
            choices.append(f"{opening(tags.after_json_key or tags.after_key)} {value}")
        return self._either(choices) + ("" if is_required else "?" if key is not None else "*")


class QuotedArguments(_Arguments):
    def rule(self, notation: Quoted) -> str:
        self._quote = notation.quote
        self._rules: dict[str, str] = {}  # by their schemas, which may refer to themselves
        self._waiting: list[tuple[str, Any]] = []
        start = self._either([self._object(kind) for kind in self._kinds(self._root) if kind["type"] == "object"])
        while self._waiting:
            name, schema = self._waiting.pop()
            self._lark.define(name, self._either([self._of_kind(kind) for kind in self._kinds(schema)]))
        return start

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._lark.declare()
            self._waiting.append((self._rules[key], schema))
        return self._rules[key]

    def _of_kind(self, schema: Schema) -> str:
        match schema["type"]:
            case "string":
                return f"{self._lark.literal(self._quote)} {self._lark.until(self._string(schema), self._quote)}"
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
        return self._json([schema])

    def _array(self, schema: Schema) -> str:
        self._refuse_any(schema, "prefixItems", "enum")
        items, least, most = schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(items, list):
            raise self._refusal("a list of items")
        if (most == 0 or items is False) and not least:
            return '"[" "]"'
        item = self._value(items)
        more = f'("," {item}){{{max(0, least - 1)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        lark = self._lark
        first = rest = ""  # the members from here on: if none came before, and if some did
        for key, value, is_required in reversed(self._members(schema)):
            if key is not None and (key != key.strip() or not key or set(key) & set('{}[],:"')):
                raise self._refusal(f"the key {key!r}")
            member = lark.rule(f'{_FREE_KEY if key is None else quote(key)} ":" {self._value(value)}')
            if key is None:
                rest = f'("," {member})*'
            first = lark.either([f"{member} {rest}", *([] if is_required else [first])])
            rest = lark.rule(f'("," {member}){"" if is_required else "?"} {rest}')
        return f'"{{" {first} "}}"'


def _constants(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [value for value in schema.get("enum", [schema["const"]]) if value == schema["const"]]
    return schema.get("enum")


def _has_type(value: Any, kind: str) -> bool:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    own = names.get(type(value), "null")
    return own == kind or (own, kind) == ("integer", "number")


def _ends_anchored(pattern: str) -> bool:
    before = pattern.removesuffix("$")
    return before != pattern and (len(before) - len(before.rstrip("\\"))) % 2 == 0
