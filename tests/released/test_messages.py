"""The wire's messages: their names, their fields, and a sample of each."""

import json
import math

import pytest

from released.messages import message_classes, schema_of
from released.shapes import assert_shape
from released.stored import SAMPLES, read_json

SCHEMAS = read_json(SAMPLES / "messages.json")
ENCODED = dict(line.split(" ", 1) for line in (SAMPLES / "messages.txt").read_text().splitlines())
FLOORS = ("minimum", "exclusiveMinimum", "minItems", "minLength")
CEILINGS = ("maximum", "exclusiveMaximum", "maxItems", "maxLength")


def breaks(old, new, where):
    """Each way in which the new schema refuses what the old one allowed, or reads it differently."""
    if "default" in old and new.get("default", "gone") != old["default"]:
        yield f"{where} had the default {old['default']!r}"
    if "anyOf" in old or "anyOf" in new:
        for one in old.get("anyOf", [old]):
            one = {key: value for key, value in one.items() if key != "default"}
            yield from min((list(breaks(one, other, where)) for other in new.get("anyOf", [new])), key=len)
        return
    if new.get("type") != old.get("type"):
        yield f"{where} was of type {old.get('type')}"
        return
    yield from narrower_limits(old, new, where)
    yield from broken_fields(old, new, where)
    for key in ("items", "additionalProperties"):
        if isinstance(old.get(key), dict):
            yield from breaks(old[key], new.get(key, {}), f"{where}[]")
    if len(old.get("prefixItems", [])) != len(new.get("prefixItems", [])):
        yield f"{where} has another length"
    for place, pair in enumerate(zip(old.get("prefixItems", []), new.get("prefixItems", []), strict=False)):
        yield from breaks(*pair, f"{where}[{place}]")


def narrower_limits(old, new, where):
    for key in FLOORS:
        if new.get(key, -math.inf) > old.get(key, -math.inf):
            yield f"{where} has a higher {key}"
    for key in CEILINGS:
        if new.get(key, math.inf) < old.get(key, math.inf):
            yield f"{where} has a lower {key}"
    if new.get("pattern") not in (None, old.get("pattern")):
        yield f"{where} has another pattern"
    for value in old.get("enum", []):
        if value not in new.get("enum", [value]):
            yield f"{where} can no longer be {value!r}"


def broken_fields(old, new, where):
    for name, field in old.get("properties", {}).items():
        if name in new.get("properties", {}):
            yield from breaks(field, new["properties"][name], f"{where}.{name}")
        else:
            yield f"{where}.{name} is gone"
    for name in new.get("required", []):
        if name not in old.get("required", []):
            yield f"{where}.{name} is now required"
    if new.get("additionalProperties") is False:
        yield f"{where} refuses the fields that a later release may add"


def test_all_the_messages_are_there():
    assert len(SCHEMAS) == 56
    assert SCHEMAS.keys() - message_classes().keys() == set()


@pytest.mark.parametrize("name", SCHEMAS)
def test_fields(name):
    assert list(breaks(SCHEMAS[name], schema_of(message_classes()[name]), name)) == []


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_released_message_is_read_and_written_again_whole(name):
    message = message_classes()[name].model_validate_json(ENCODED[name])
    assert_shape(json.loads(message.model_dump_json()), json.loads(ENCODED[name]), name)
