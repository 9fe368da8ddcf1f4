"""Whatever a schema's grammar allows is valid, and a schema that it could not hold to is refused."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from potluck.data.schemas import read_schema
from potluck.errors import BudgetError, PotluckError, UsageError
from structured import END, NESTED, PETS, WORD, Walker, prompter_of, record

SCHEMAS = {
    "nested": NESTED,
    "JSON mode": {"type": "object"},
    "a number alone": {"type": "integer", "minimum": 7, "maximum": 1200, "multipleOf": 7},
    "texts that the tokenizer changes": {"enum": ["\ufb01n", f"a{END}", " e\u0301"]},
    "allOf": {"allOf": [record(a=WORD), record(b={"type": "null"})]},
    "anyOf beside properties": record(a=WORD) | {"anyOf": [record(b={"type": "null"}), record(c={"type": "null"})]},
    "a tuple of an old draft": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [WORD, {"$ref": "#/definitions/a~1b%20c"}],
        "additionalItems": False,
        "definitions": {"a/b c": PETS["dog"]},
    },
    "keywords as names": record(title=WORD, **{"$ref": {"const": {"not": 1}}}) | {"x-own": 1, "uniqueItems": False},
}
CHAIN = {str(number): {"items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(900)} | {"900": {}}
BAD = {
    "must be a JSON object": [1],
    "not valid JSON": {"maximum": float("nan")},
    "'maxlength' at #/properties/a/maxlength": record(a={"maxlength": 3}),
    "'uniqueItems'": {"type": "array", "uniqueItems": True},
    "'not'": {"$ref": "#/$defs/a", "$defs": {"a": {"not": {}}}},
    "'x-guidance'": {"x-guidance": {"lenient": True}},
    "Only its own parts": {"$ref": "http://127.0.0.1/schema.json"},
    "does not have": {"$ref": "#/$defs/missing"},
    "wrong kind of value at #/required": {"required": "a"},
    "should have a schema at #/properties/a": {"properties": {"a": "string"}},
    "Invalid type: text": {"type": "text"},
    "Unknown format": {"type": "string", "format": "colour"},
    "pattern cannot be read": {"type": "string", "pattern": "(?=a)b"},
    "pattern of more than": {"pattern": "a?" * 600},
    "Unsatisfiable": {"type": "integer", "minimum": 3, "maximum": 2},
    "no text satisfies": {"$ref": "#"},
    "may never end": record(a={"$ref": "#"}),
    "may overlap": {"oneOf": [PETS["cat"], PETS["cat"]]},
    r"2\*\*53": {"enum": [2**53 + 1]},
    "100,000 characters": {"const": "a" * 100_000},
    "2,000 subschemas": {"properties": dict.fromkeys(map(str, range(2000)), True)},
    "nested deeper": json.loads('{"items": ' * 33 + "{}" + "}" * 33),
    "depths add up": {"$ref": "#/$defs/0", "$defs": CHAIN},
}


@pytest.fixture(scope="module")
def walkers():
    return {kind: Walker(prompter_of(kind, spare_rows=40)) for kind in ("bytes", "sentencepiece")}


@pytest.fixture(scope="module")
def walker(walkers):
    return walkers["bytes"]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", SCHEMAS)
def test_any_walk_is_valid(walkers, kind, name):
    walker, texts = walkers[kind], set()
    for seed in range(5):
        answer = walker.walk(walker.start(schema=SCHEMAS[name]), seed)
        assert max(answer) < len(walker.prompter.tokenizer)
        texts.add(text := walker.prompter.decode(answer))
        jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    assert len(texts) > 1


def test_masks_depend_on_the_answer_alone_and_agree_with_forced_tokens(walker):
    answers = [walker.walk(walker.start(schema=NESTED), seed) for seed in range(3)]
    places = [answer[:length] for answer in answers for length in range(len(answer))]
    wandering, forced_tokens = walker.start(schema=NESTED), 0
    for place in random.Random(0).sample(places, 80):
        assert np.array_equal(wandering.mask(place), walker.start(schema=NESTED).mask(place))
        forced = wandering.forced(place)
        forced_tokens += len(forced)
        for count, token in enumerate(forced):
            assert np.flatnonzero(wandering.mask(place + forced[:count])).tolist() == [token]
    assert forced_tokens > 80


def test_forced_text_is_in_the_tokenizers_own_tokens(walker):
    value = {"name": "town", "open": True}
    assert walker.start(schema={"const": value}).forced([]) == walker.encode(json.dumps(value) + END)


def test_no_space_is_free(walker):
    constraint = walker.start(schema={"type": "object"})
    assert walker.accepts(constraint, '{"a": [1, 2]}')
    for text in (' {"a": 1}', '{\n"a": 1}', '{"a":  1}', '{"a": [1,  2]}', '{"a": 1 }', '{"a": 1}\n'):
        assert not walker.accepts(constraint, text)


@pytest.mark.parametrize(
    ("schema", "start", "ends"),
    [
        ({"type": "integer"}, "", True),
        ({"type": "object"}, '{"a": [0.', True),
        ({"type": "string"}, '"', False),
        ({"type": "string", "pattern": "^[0-9]{30}$"}, '"', False),
    ],
)
def test_a_number_ends_after_twenty_digits(walker, schema, start, ends):
    constraint, (digit,) = walker.start(schema=schema), walker.encode("7")
    assert [constraint.mask(walker.encode(start + "7" * count))[digit] for count in (19, 20)] == [True, not ends]


def test_other_properties_are_written_only_if_the_schema_asks(walker):
    text, schema = '{"a": null, "b": 1}', record(a={"type": "null"})
    assert not walker.accepts(walker.start(schema=schema), text)
    assert walker.accepts(walker.start(schema=schema | {"additionalProperties": True}), text)


def test_a_path_beyond_the_lexers_limit_does_not_spoil_others(walker, monkeypatch):
    monkeypatch.setattr("potluck.inference.grammar.constraint._LIMITS", llguidance.LLParserLimits(max_lexer_states=900))
    constraint = walker.start(schema={"type": "string", "maxLength": 9000})
    with pytest.raises(PotluckError, match="too many states"):
        constraint.mask(walker.encode('"' + "town" * 1000))
    assert walker.accepts(constraint, '"town"')


def test_a_schema_that_turns_endless_later_fails_only_then(walker):
    endless = {"$defs": {"a": record(a={"$ref": "#/$defs/a"})}, "anyOf": [{"type": "null"}, {"$ref": "#/$defs/a"}]}
    constraint = walker.start(schema=endless)
    with pytest.raises(PotluckError, match="may never end"):
        constraint.mask(walker.encode("{"))
    assert walker.accepts(constraint, "null")


@pytest.mark.parametrize("message", BAD)
def test_bad_schemas(walker, message):
    with pytest.raises(UsageError, match=message):
        walker.start(schema=BAD[message])


def test_what_cannot_go_with_a_schema(walker):
    with pytest.raises(UsageError, match="ignore-eos"):
        walker.start(schema={}, ignore_eos=True)
    with pytest.raises(UsageError, match="last assistant message"):
        walker.start(walker.reply().format, "content", schema={}, prefill=True)
    with pytest.raises(BudgetError, match="Raise --ram"):
        Walker(walker.prompter, room_bytes=1 << 20).start(schema={})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "schema.json").write_text(
        json.dumps(NESTED, indent=2, ensure_ascii=False), encoding, None, "\r\n"
    )
    assert read_schema(path) == NESTED


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not valid JSON"), ('{"type": 1, "type": 2}', "'type' is repeated"), (" " * 10**6 + "{}", "longer than")],
    ids=["empty", "repeated", "long"],
)
def test_bad_files(tmp_path, text, message):
    (path := tmp_path / "schema.json").write_text(text)
    with pytest.raises(UsageError, match=f"schema.json .*{message}"):
        read_schema(path)
