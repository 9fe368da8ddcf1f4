"""In each family's notation, whatever the grammar allows is parsed as the calls or the content that were demanded."""

import functools
import json
import re
from dataclasses import astuple

import jsonschema
import pytest

from potluck.data.replies import formats
from potluck.data.replies.formats import HARMONY, THINK, ReplyFormat
from potluck.errors import UsageError
from potluck.options import NamedTool
from structured import NESTED, WORD, Walker, prompter_of, record

NAMES = {value: name for name, value in vars(formats).items() if isinstance(value, formats.CallFormat)}
FORMATS = {NAMES[calls]: ReplyFormat(THINK, calls=calls) for calls in formats.CALL_FORMATS} | {
    "HARMONY": HARMONY,
    "HERMES_LIST": ReplyFormat(calls=formats.HERMES_LIST),
    "GEMMA_4": ReplyFormat(formats.REASONING_FORMATS[2], calls=formats.GEMMA_4),
    "MISTRAL": ReplyFormat(formats.REASONING_FORMATS[1], calls=formats.MISTRAL),
    "GRANITE_3": ReplyFormat(THINK, formats.GRANITE_RESPONSE, formats.GRANITE_3),
}
PARAMETERS = {"get": NESTED, "get_more": record("b", a=WORD, b={}), "rest": {"type": "object", "properties": {}}}
_MARKER = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<\uff5c[^<>\s]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]")
_TAG = re.compile(r"</?(?:think|tool_call|arg_key|arg_value|minimax:tool_call)>")


def tools(**more):
    functions = [{"name": name, "parameters": schema} | more for name, schema in PARAMETERS.items()]
    return [{"type": "function", "function": function} for function in functions]


def texts_of(fields):
    return [text for one in fields if one for text in ([one] if isinstance(one, str) else texts_of(one))]


@functools.cache
def walker_with(has_special_tags):
    """Tags such as <think> are special tokens in some tokenizers, and text in others."""
    text = " ".join(text for format in FORMATS.values() for text in phrases_of(format))
    special = {*_MARKER.findall(text), *(_TAG.findall(text) if has_special_tags else ())}
    return Walker(prompter_of("bytes", sorted(special)))


def phrases_of(format):
    spans = [astuple(one) for one in (format.reasoning, format.content, format.calls) if one]
    return texts_of([[one for one in fields if not isinstance(one, bool)] for fields in spans])


def replies(format, count=2, phase="start", **options):
    for seed in range(count):
        walker = walker_with(has_special_tags=seed % 2 == 1)
        answer = walker.walk(walker.start(format, phase, **options), seed, phrases_of(format))
        yield walker.read(answer, walker.reply(format, phase, options.get("tools", ())))


def check_calls(reply):
    for call in reply.calls:
        checker = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(call.arguments), PARAMETERS[call.name], format_checker=checker)


@pytest.mark.parametrize("name", FORMATS)
def test_required_and_named_calls(name):
    for reply in replies(FORMATS[name], tools=tools(), tool_choice="required"):
        assert (bool(reply.calls), reply.content) == (True, "")
        check_calls(reply)
    for reply in replies(
        FORMATS[name],
        phase="reasoning" if FORMATS[name].reasoning else "start",
        tools=tools(),
        tool_choice=NamedTool("get"),
    ):
        assert ([call.name for call in reply.calls], reply.content) == (["get"], "")
        check_calls(reply)


@pytest.mark.parametrize("name", FORMATS)
def test_strict_tools_leave_the_choice_to_the_model(name):
    format = FORMATS[name]
    found = list(replies(format, 4, tools=tools(strict=True), parallel_tool_calls=False))
    for reply in found:
        check_calls(reply)
        assert not format.calls.trigger or format.calls.trigger not in reply.content
    assert max(len(reply.calls) for reply in found) <= 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_schema_holds_for_the_content_after_reasoning(name):
    for reply in replies(FORMATS[name], tools=tools(), schema=PARAMETERS["get_more"]):
        if not reply.calls:
            jsonschema.validate(json.loads(reply.content), PARAMETERS["get_more"])


@pytest.mark.parametrize("has_special_tags", [False, True])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("HERMES", '<tool_call>\n{"name": "get_more", "arguments": {"a": "x<y", "b": [1]}}\n</tool_call>'),
        ("LLAMA", '{"name": "get_more", "parameters": {"a": "x"}}'),
        ("QWEN_XML", "<tool_call>\n<function=get_more>\n<parameter=a>\n1\n<b\n</parameter>\n</function>\n</tool_call>"),
        ("GLM", '<tool_call>get_more<arg_key>a</arg_key><arg_value>"x"</arg_value></tool_call>'),
        ("GEMMA_4", '<|tool_call>call:get_more{a:<|"|>x,y:<|"|>,b:{c:[1,true],d:null}}<tool_call|>'),
        ("MISTRAL", '[TOOL_CALLS]get_more[ARGS]{"a": "x"}'),
    ],
)
def test_a_familys_own_calls_are_allowed(name, call, has_special_tags):
    walker, format = walker_with(has_special_tags), FORMATS[name]
    thought = f"{format.reasoning.opening}\nLet me see.\n{format.reasoning.closing}\n\n"
    twice = call + format.calls.between + call
    for options, allowed, refused in (
        ({"tool_choice": "required"}, [call, thought + call], ["Hi", thought, call.replace("get_more", "other")]),
        ({"tool_choice": NamedTool("get_more")}, [call], [twice, "Hi" + call]),
        ({"schema": record(b=WORD)}, [call, thought + '{"b": "x"}'], ["Hi"]),
        ({"tools": tools(strict=True)}, ["Hi <there>", thought + "Hi", thought + call], [call.replace("_more", "")]),
    ):
        constraint = walker.start(format, **{"tools": tools()} | options)
        assert [text for text in allowed + refused if walker.accepts(constraint, text)] == allowed
    assert walker.accepts(walker.start(format, tools=tools(), tool_choice="required"), twice) == format.calls.parallel


def test_reasoning_that_the_prompt_has_closed_stays_closed():
    walker, format = walker_with(True), FORMATS["HERMES"]
    assert walker.accepts(walker.start(format, schema={}), "<think>a</think>1")
    assert not walker.accepts(walker.start(format, cue="<think>\n\n</think>\n\n", schema={}), "<think>a</think>1")


def test_tools_that_demand_nothing_need_no_grammar():
    walker = walker_with(True)
    assert walker.start(FORMATS["HERMES"], tools=tools()) is None
    assert walker.start(FORMATS["HERMES"], tools=tools(strict=True), tool_choice="none") is None
    assert walker.start(FORMATS["LLAMA"], tools=tools(), parallel_tool_calls=False) is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("HERMES", {"tool_choice": "required"}, "no tools"),
        ("HERMES", {"tools": tools(name='a"b'), "tool_choice": "required"}, "cannot be written"),
        ("HERMES", {"tools": tools(name=""), "tool_choice": "required"}, "cannot be written"),
        ("HERMES", {"tools": tools(), "tool_choice": NamedTool("other")}, "'other', which is not one"),
        ("HERMES", {"tools": tools(parameters={"type": "array"}, strict=True)}, "'get' must have the type object"),
        ("HERMES", {"tools": tools(parameters={"if": {}}), "tool_choice": "required"}, "'get' has the keyword 'if'"),
        ("QWEN_XML", {"tools": tools(parameters=record(a={"format": "ipv6"}), strict=True)}, "'ipv6' where"),
        ("GEMMA_4", {"tools": tools(parameters=record(a={"prefixItems": []}), strict=True)}, "prefixItems where"),
    ],
)
def test_calls_that_cannot_be_enforced(name, options, message):
    with pytest.raises(UsageError, match=message):
        walker_with(True).start(FORMATS[name], **options)
