import itertools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from potluck.data.replies import formats
from potluck.data.replies.formats import HARMONY, HERMES, THINK, ReplyFormat
from potluck.data.replies.parts import Content, Reasoning, ToolCall
from potluck.data.replies.reader import parser_for
from potluck.data.replies.reply import Reply

TOOLS = {"add": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}, "add_all": {}}
ARGUMENTS = '{"a": "é", "n": 1}'
ADD = ToolCall("add", ARGUMENTS)
OBJECT = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{OBJECT}\n</tool_call>"
PARAMETERS = "<parameter=a>\né\n</parameter>\n<parameter=n>\n1\n</parameter>\n"
XML = f"<tool_call>\n<function=add>\n{PARAMETERS}</function>\n</tool_call>"
QWEN, QWEN_XML = ReplyFormat(THINK, None, HERMES), ReplyFormat(THINK, None, formats.QWEN_XML)
GRANITE = ReplyFormat(THINK, formats.GRANITE_RESPONSE, formats.GRANITE_3)


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "▁")


CALLS = {
    "HERMES": TAGGED,
    "QWEN_XML": XML,
    "GLM": "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>é</arg_value>"
    "<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
    "LLAMA": "<|python_tag|>" + OBJECT.replace("arguments", "parameters"),
    "MISTRAL": f"[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}",
    "MISTRAL_NEMO": f"[TOOL_CALLS] [{OBJECT}]",
    "GRANITE_3": f"<|tool_call|>[{OBJECT}]",
    "GEMMA_4": '<|tool_call>call:add{a:<|"|>é<|"|>,n:1}<tool_call|>',
    "DEEPSEEK_3_1": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>add<|tool~sep|>{ARGUMENTS}<|tool~call~end|><|tool~calls~end|>"
    ),
    "DEEPSEEK_R1": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>add\n```json\n{ARGUMENTS}\n```"
        "<|tool~call~end|><|tool~calls~end|>"
    ),
    "DEEPSEEK_4": deepseek(
        '<|DSML|tool_calls>\n<|DSML|invoke name="add">\n<|DSML|parameter name="a" string="true">é</|DSML|parameter>\n'
        '<|DSML|parameter name="n" string="false">1</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|tool_calls>'
    ),
    "MINIMAX_2": '<minimax:tool_call>\n<invoke name="add">\n<parameter name="a">é</parameter>\n'
    '<parameter name="n">1</parameter>\n</invoke>\n</minimax:tool_call>',
}
FORMATS = {name: ReplyFormat(THINK, None, getattr(formats, name)) for name in CALLS}
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
HARMONY_CALL = f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}"


def joined(parts):
    """Neighbours of one kind as one part."""
    result = []
    for kind, group in itertools.groupby(parts, type):
        run = list(group)
        result += run if kind is ToolCall else [kind("".join(part.text for part in run))]
    return result


def parse_pieces(pieces, format, tools=TOOLS, phase="start"):
    parser = parser_for(Reply(format, tools, phase))
    return joined([part for piece in pieces for part in parser.push(piece)] + parser.push("", is_last=True))


def parse(text, *args, **kwargs):
    parts = parse_pieces([text], *args, **kwargs)
    assert parse_pieces(text, *args, **kwargs) == parts
    return parts


@pytest.mark.parametrize("name", CALLS)
def test_each_format_gives_reasoning_content_and_calls(name):
    text = f"<think>\nHm.\n</think>\n\nWell.\n{CALLS[name]}\n{CALLS[name]}\n"
    assert parse(text, FORMATS[name]) == [Reasoning("Hm."), Content("Well."), ADD, ADD]


@pytest.mark.parametrize("name", CALLS)
def test_what_only_looks_like_a_call_stays_text(name):
    call, format = CALLS[name], FORMATS[name]
    assert parse(f"<think>{call}</think>No.", format) == [Reasoning(call), Content("No.")]
    assert parse(call, format, phase="reasoning") == [Reasoning(call)]
    assert parse(call, format, tools={}) == [Content(call)]
    value = call.rindex("1")
    for text in (call.replace("add", "adder"), call[:value], call[:value] + "1 1" + call[value + 1 :]):
        assert parse(text, format) == [Content(text)]
    broken = call.replace("add", "other")
    assert parse(f"{broken} {call}", format) == [Content(broken), ADD]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (OBJECT, [ADD]),
        (f" [{OBJECT}, {OBJECT}]\n", [ADD, ADD]),
        (f"{OBJECT}; {OBJECT}", [ADD, ADD]),
        (f"<tool_call>[{OBJECT}]", [ADD]),
        (f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "add"}}</tool_call>', [ADD]),
        (f"Before.\n{TAGGED}\nAfter.", [Content("Before."), ADD, Content("\nAfter.")]),
        (TAGGED.replace("é", "</tool_call>"), [ToolCall("add", ARGUMENTS.replace("é", "</tool_call>"))]),
        ("<think>\n\n</think>\n\n    indented", [Content("    indented")]),
        ("<think>Cut off </thi", [Reasoning("Cut off </thi")]),
    ],
    ids=range(9),
)
def test_the_ways_in_which_models_vary(text, parts):
    assert parse(text, QWEN) == parts


@pytest.mark.parametrize(
    "text",
    [
        f"{OBJECT} is how to call it.",
        f"Write {OBJECT}",
        "  Use <think> and </think>. \n",
        TAGGED.replace("1", "NaN"),
        TAGGED.replace("1", "1" * 5000),
        TAGGED.replace("é", "\\ud800"),
        TAGGED.replace(ARGUMENTS, "[1]"),
        "<tool_call>" + '{"name":' * 5000,
        XML.partition("<parameter=n>")[0],
    ],
    ids=range(9),
)
def test_text_is_kept_as_it_is(text):
    assert parse_pieces([text[:50], text[50:]], QWEN) == [Content(text)]


def test_reasoning_that_the_prompt_has_opened():
    for text in ("Hm.\n</think>\n\nYes.", "<think>\nHm.</think> Yes."):
        assert parse(text, QWEN, phase="reasoning") == [Reasoning("Hm."), Content("Yes.")]


def test_granite_wraps_its_answer():
    assert parse("<think>Hm.</think><response>Yes.</response>", GRANITE) == [Reasoning("Hm."), Content("Yes.")]


@pytest.mark.parametrize(
    "text", ["Plain words", '{"answer": 4, "because": "', "The <tool_call> tag", "<tool_call>{'a' and so on"]
)
def test_text_that_cannot_be_a_call_is_not_held_back(text):
    assert joined(parser_for(Reply(QWEN, TOOLS)).push(text)) == [Content(text)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  a</parameter>b\n", "\n  a</parameter>b\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1, 'a', None]", [1, "a", None]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, "words", "words"),
    ],
)
def test_a_tagged_value_has_the_type_in_its_schema(schema, text, value):
    tools = {"add": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    call = f"<tool_call><function=add><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert parse(call, QWEN_XML, tools) == [ToolCall("add", json.dumps({"a": value}))]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.<|return|>", [Reasoning("Hm."), Content("Yes.")]),
        (f"{ANALYSIS}Hm.{NEXT}{HARMONY_CALL}", [Reasoning("Hm."), ADD]),
        (f" to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>", [ADD]),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}Yes.", [Content("Wait.\n\nYes.")]),
        (f"{ANALYSIS}to=functions.add {ARGUMENTS}", [Reasoning(f"to=functions.add {ARGUMENTS}")]),
        (HARMONY_CALL[:-1], [Content(f"to=functions.add {ARGUMENTS[:-1]}")]),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", [Content("to=python 1 + 1")]),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", [Reasoning("Hm."), Content("Yes.")]),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", [Reasoning("Hm.")]),
        ("<|channel|>final No marker.", [Content("No marker.")]),
        ("No header.", [Content("No header.")]),
    ],
    ids=range(11),
)
def test_gpt_oss(text, parts):
    assert parse(text, HARMONY) == parts


@st.composite
def replies(draw):
    """A format, and a text of its calls and markers, whole and in shreds."""
    format = draw(st.sampled_from([*FORMATS.values(), GRANITE, HARMONY, HARMONY]))
    own = [CALLS[name] for name in CALLS if FORMATS[name].calls == format.calls]
    markers = [HARMONY_CALL, ANALYSIS, FINAL, NEXT] if format == HARMONY else [*own, OBJECT, "<think>", "</think>"]
    markers += ["<response>", "</response>"] if format == GRANITE else []
    whole = st.sampled_from([*markers, " ", "\n", "word", ";"])
    shreds = st.builds(lambda text, start, stop: text[start:stop], whole, st.integers(0, 12), st.integers(-40, 40))
    return format, "".join(draw(st.lists(whole | shreds, max_size=8)))


@settings(max_examples=300)
@given(replies(), st.lists(st.integers(0, 300)), st.sampled_from(["start", "reasoning", "content"]))
@example((QWEN, "a \n</think> \n b \n" + TAGGED + " "), [], "reasoning")
def test_any_split_gives_the_same_parts(reply, cuts, phase):
    format, text = reply
    pieces = [text[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), None])]
    parts = parse(text, format, phase=phase)
    assert parse_pieces(pieces, format, phase=phase) == parts
    if format != HARMONY and not any(isinstance(part, ToolCall) for part in parts):
        assert "".join(part.text for part in parts).count("word") == text.count("word")
