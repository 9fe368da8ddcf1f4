"""JSON schemas from users: reading one, refusing what a grammar would not enforce, and putting it in a plain form.

The plain form has no annotations, and each `$ref` points into the root's `$defs`. It allows nothing more than the
original.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from potluck.data.text import checked, open_text
from potluck.errors import UsageError

Schema = dict[str, Any]

MOST_CHARACTERS = 100_000
MOST_PARTS = 2_000  # subschemas and required names
_MOST_FILE_CHARACTERS = 10 * MOST_CHARACTERS
_MOST_DEPTH = 32
_MOST_REFERRED_DEPTH = 500  # of all definitions together. llguidance follows references on the stack
_MOST_PATTERN_CHARACTERS = 1_000
_LARGEST_EXACT = 2**53  # llguidance holds numbers as floats
_DEFINITIONS = "#/$defs/"

_ANNOTATIONS = {
    *("$anchor", "$comment", "$defs", "$id", "$schema", "contentEncoding", "contentMediaType", "default"),
    *("definitions", "deprecated", "description", "discriminator", "example", "examples", "id", "readOnly", "title"),
    "writeOnly",
}
_NEUTRAL: Schema = {"uniqueItems": False, "nullable": False, "propertyNames": {"type": "string"}}
_SCHEMAS = {"items", "additionalItems", "additionalProperties"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_MAPS = {"properties", "patternProperties"}
_VALUES: dict[str, Any] = {
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], int),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], int | float),
    "type": str | list,
    "required": list,
    "enum": list,
    "const": object,
    "pattern": str,
    "format": str,
}


def read_schema(path: Path) -> Schema:
    with open_text(path) as file:
        text = checked(file.read(_MOST_FILE_CHARACTERS + 1), str(path))
    if len(text) > _MOST_FILE_CHARACTERS:
        raise UsageError(f"{path} is longer than the limit of {_MOST_FILE_CHARACTERS:,} characters.")
    try:
        schema = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}).") from error
    plain_schema(schema, str(path))
    return schema


def plain_schema(schema: Any, name: str) -> Schema:
    """`name` says in errors whose schema it is."""
    if not isinstance(schema, Mapping):
        raise UsageError(f'{name} must be a JSON object, such as {{"type": "object"}}.')
    try:
        copy = json.loads(json.dumps(schema, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON ({error}).") from error
    plain = _Simplifier(copy, name).simplify()
    if len(json.dumps(plain, ensure_ascii=False)) > MOST_CHARACTERS:
        raise UsageError(f"{name} is longer than the limit of {MOST_CHARACTERS:,} characters, annotations aside.")
    return plain


def resolve(schema: Any, root: Schema) -> Any:
    """The definition that a subschema of the plain `root` refers to, if it is only a reference."""
    for _ in range(_MOST_DEPTH):  # references may go in a circle
        if isinstance(schema, dict) and schema.keys() - {"$defs"} == {"$ref"}:
            schema = root["$defs"][schema["$ref"].removeprefix(_DEFINITIONS)]
    return schema


class _Simplifier:
    def __init__(self, original: Schema, name: str) -> None:
        self._original, self._name = original, name
        self._references: list[str] = []  # each one's place is its name in the new `$defs`
        self._subschemas: list[Schema] = []
        self._parts = self._depth = 0

    def simplify(self) -> Schema:
        root, definitions = self._subschema(self._original, "#", 1), {}
        referred_depth = 0
        for number, reference in enumerate(self._references):  # which grows meanwhile
            self._depth = 0
            definitions[str(number)] = self._subschema(self._target(reference), reference, 1)
            referred_depth += self._depth
            if referred_depth > _MOST_REFERRED_DEPTH:
                raise self._error(f"has definitions whose depths add up to more than {_MOST_REFERRED_DEPTH}.")
        if definitions:
            root["$defs"] = definitions
        for schema in self._subschemas:
            if "oneOf" in schema and "anyOf" not in schema and _are_tagged(schema["oneOf"], root):
                schema["anyOf"] = schema.pop("oneOf")  # llguidance does not look behind references for this
        if not any(map(_combines, self._subschemas)):
            for schema in filter(_lists_all_properties, self._subschemas):
                schema["additionalProperties"] = False  # so that the object's end is forced
        return root

    def _subschema(self, schema: Any, place: str, depth: int) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise self._error(f"should have a schema at {place}.")
        if depth > _MOST_DEPTH:
            raise self._error(f"is nested deeper than the limit of {_MOST_DEPTH}.")
        self._depth = max(self._depth, depth)
        self._count(1)
        plain = {
            keyword: self._value(keyword, value, f"{place}/{keyword}", depth + 1)
            for keyword, value in schema.items()
            if not _is_idle(keyword, value)
        }
        self._subschemas.append(plain)
        return plain

    def _value(self, keyword: str, value: Any, place: str, depth: int) -> Any:
        if keyword == "$ref" and isinstance(value, str):
            if value not in self._references:
                self._references.append(value)
            return f"{_DEFINITIONS}{self._references.index(value)}"
        if keyword in _MAPS and isinstance(value, dict):
            self._count(sum(isinstance(one, bool) for one in value.values()))
            if keyword == "patternProperties":
                self._check_patterns(list(value), place)
            return {key: self._subschema(one, f"{place}/{key}", depth) for key, one in value.items()}
        if keyword in {*_LISTS, "items"} and isinstance(value, list):
            self._count(sum(isinstance(one, bool) for one in value))
            return [self._subschema(one, f"{place}/{index}", depth) for index, one in enumerate(value)]
        if keyword in _SCHEMAS:
            return self._subschema(value, place, depth)
        if keyword not in {"$ref", *_MAPS, *_LISTS, *_VALUES}:
            raise self._error(f"has the keyword {keyword!r} at {place}, which cannot be enforced. Leave it out.")
        if keyword not in _VALUES or not isinstance(value, _VALUES[keyword]):
            raise self._error(f"has the wrong kind of value at {place}.")
        if keyword in ("required", "type") and not all(isinstance(one, str) for one in value):
            raise self._error(f"should have strings at {place}.")
        if keyword in ("const", "enum") and any(abs(number) > _LARGEST_EXACT for number in _numbers(value)):
            raise self._error(f"has a number beyond 2**53 at {place}, which cannot be written exactly.")
        if keyword == "required":
            self._count(len(value))
        if keyword == "pattern":
            self._check_patterns([value], place)
        return value

    def _target(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise self._error(f"refers to {reference!r}. Only its own parts can be used, as in '#/$defs/name'.")
        target: Any = self._original
        try:
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError) as error:
            raise self._error(f"refers to {reference!r}, which it does not have.") from error
        return target

    def _check_patterns(self, patterns: list[str], place: str) -> None:
        if any(len(pattern) > _MOST_PATTERN_CHARACTERS for pattern in patterns):
            raise self._error(f"has a pattern of more than {_MOST_PATTERN_CHARACTERS:,} characters at {place}.")

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MOST_PARTS:
            raise self._error(f"has more than the limit of {MOST_PARTS:,} subschemas and required names.")

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{self._name} {problem}")


def _is_idle(keyword: str, value: Any) -> bool:
    """Whether a keyword says nothing about what is valid. llguidance would take its options from x-guidance."""
    is_extension = keyword.startswith("x-") and keyword != "x-guidance"
    return is_extension or keyword in _ANNOTATIONS or (keyword in _NEUTRAL and _NEUTRAL[keyword] == value)


def _are_tagged(branches: list[Any], root: Schema) -> bool:
    """Whether all are objects that require one property, with a different string in each."""
    tags = [dict(_tags(resolve(branch, root))) for branch in branches]
    shared = set.intersection(*map(set, tags)) if tags else set()
    return any(len({own[key] for own in tags}) == len(tags) for key in shared)


def _tags(schema: Any) -> Iterator[tuple[str, str]]:
    match schema:
        case {"type": "object", "properties": properties, "required": required}:
            for key in required:
                match properties.get(key):
                    case {"const": str(tag)} | {"enum": [str(tag)]}:
                        yield key, tag


def _combines(schema: Schema) -> bool:
    """Whether one value must satisfy it and another schema at once, or must not. Neither may then be narrowed."""
    keywords = schema.keys() - {"$defs", "type"}
    is_choice = bool(keywords & {"$ref", "anyOf", "const", "enum"})
    others = keywords & {*_MAPS, *_SCHEMAS, "$ref", "anyOf", "prefixItems", "required", "minProperties"}
    return bool(keywords & {"allOf", "oneOf"}) or (is_choice and bool(others) and len(keywords) > 1)


def _lists_all_properties(schema: Schema) -> bool:
    if schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        return False
    return bool(schema.get("properties")) and set(schema.get("required", ())) <= schema["properties"].keys()


def _numbers(value: Any) -> Iterator[int | float]:
    waiting = [value]
    while waiting:
        match waiting.pop():
            case dict() as mapping:
                waiting += mapping.values()
            case list() as items:
                waiting += items
            case int() | float() as number:
                yield number


def _without_repeats(pairs: list[tuple[str, Any]]) -> Schema:
    mapping: Schema = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is repeated")
        mapping[key] = value
    return mapping
