"""Small templates, each with one family's markers and habits."""

import functools
import json

import pytest

from chat_templates import (
    ANSWER,
    ARGUMENTS,
    QUESTION,
    THOUGHT,
    TOOLS,
    calling,
    prompt_text,
    prompter_with,
    read,
    result,
    round_trip,
)
from potluck.data.replies import formats
from potluck.errors import UsageError
from potluck.options import GenerationOptions

OFFER = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
THINKS = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
OBJECT = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
TAKE_TURNS = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls "
    "and not (m.role == 'system' and m is sameas messages[0]) %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
)
GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:"
    "{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for one in v %}{{ show(one) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def turns(call="", thought="", cue="", head=OFFER, body="{{ m.content or '' }}", calls="{}"):
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    section = "{% if m.tool_calls %}" + calls.replace("{}", each) + "{% endif %}" if call else ""
    return (
        head + "{% for m in messages %}<|turn|>{{ m.role }}:" + thought + body + section + "<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + cue + "{% endif %}"
    )


def each_argument(text):
    return "{% for k, v in f.arguments | items %}" + text + "{% endfor %}"


TEMPLATES = {
    "HERMES": turns(f"<tool_call>\n{OBJECT}\n</tool_call>", THINKS, SWITCH),
    "QWEN_XML": turns(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        THINKS,
        "<think>\n",
    ),
    "GLM": turns(
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
        + "</tool_call>",
        THINKS,
    ),
    "LLAMA": turns(
        "{{ raise_exception('one call') if loop.length > 1 }}" + OBJECT.replace("'arguments'", "'parameters'")
    ),
    "MISTRAL": turns(
        "{{ raise_exception('bad id') if c.id | length != 9 }}[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        head=OFFER + TAKE_TURNS,
        body="{% if m.content is string %}{{ m.content }}{% else %}[THINK]{{ m.content[0].thinking }}[/THINK]"
        "{{ m.content[1].text }}{% endif %}",
    ),
    "GEMMA_4": turns(
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        head=GEMMA_VALUE + OFFER,
    ),
    "DEEPSEEK_3_1": turns(
        "<|tool~call~begin|>{{ f.name }}<|tool~sep|>{{ f.arguments + '' }}<|tool~call~end|>".replace("|", "\uff5c"),
        head="",
        calls="<\uff5ctool~calls~begin\uff5c>{}<\uff5ctool~calls~end\uff5c>",
    ).replace("~", "▁"),
    "GRANITE_3": turns(head="{% if tools %}Answer <|tool_call|> and a list. {% endif %}" + OFFER),
    "HERMES_LIST": turns(head="{{ raise_exception('no system') if messages[0].role == 'system' }}" + TAKE_TURNS),
    "HARMONY": (
        "Reasoning: {{ reasoning_effort or 'medium' }}"
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
        "{% for m in messages %}{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
THINKERS = ("HERMES", "QWEN_XML", "GLM", "MISTRAL", "GEMMA_4", "HARMONY")


@functools.cache
def prompter(name):
    return prompter_with(TEMPLATES[name])


def text(name, *messages, **options):
    return prompt_text(prompter(name), messages or [QUESTION], **options)


def after_question(name, *messages, **options):
    return text(name, QUESTION, *messages, **options).rpartition("assistant")[2].removeprefix(":")


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_parsed_back(name):
    calls = formats.HARMONY.calls if name == "HARMONY" else getattr(formats, name)
    assert prompter(name).reply_format.calls == calls
    thought = THOUGHT if name in THINKERS else ""
    _, reader = round_trip(prompter(name), {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT})
    assert (reader.reasoning, reader.content, reader.calls) == (thought, ANSWER, [])
    for arguments in [ARGUMENTS] if calls.parallel else [[one] for one in ARGUMENTS]:
        _, reader = round_trip(prompter(name), calling(arguments, reasoning_content=THOUGHT))
        assert (reader.reasoning, reader.content) == (thought, "")
        assert [json.loads(call.arguments) for call in reader.calls] == arguments


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_of_an_agents_conversation_reaches_the_model(name):
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    prompt = text(
        name,
        {"role": "developer", "content": "rule 1"},
        {"role": "system", "content": "rule 2"},
        QUESTION,
        calling([{"town": "Cork"}, {"town": "Cobh"}], content="Wait.", reasoning_content="Hm."),
        result(1),
        result(0),
        {"role": "user", "content": "and then?"},
        {"role": "assistant", "content": "low water", "tool_calls": []},
        {"role": "system", "content": "rule 3"},
        {"role": "user", "content": "thanks"},
        tools=[*TOOLS, bare],
    )
    words = ["rule 1", "rule 2", "Wait.", "Cork", "result 0", "result 1", "and then?", "low water", "rule 3", "thanks"]
    assert sorted(words, key=prompt.index) == words
    assert ("Cobh" in prompt, "bare_tool" in prompt, "Hm." in prompt) == (True, True, name in THINKERS)


def test_messages_that_a_template_takes_are_left_as_they_are():
    messages = [QUESTION, {"role": "system", "content": "rule"}, QUESTION, QUESTION]
    stock = prompter("HERMES").tokenizer.apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert text("HERMES", *messages, tools=TOOLS) == stock


def test_a_template_with_no_field_for_reasoning_gets_it_in_the_content():
    message = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    prompt = prompt_text(prompter_with(turns(cue=SWITCH)), [QUESTION, message, QUESTION])
    assert "assistant:<think>\nHm.\n</think>\nYes.<|over|>" in prompt


def test_a_system_message_that_only_a_last_question_carries_is_not_lost_after_a_result():
    body = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content if m.role != 'system' }}"
    own = prompter_with(turns(f"<tool_call>{OBJECT}</tool_call>", body=body))
    asked = [{"role": "system", "content": "first rule"}, QUESTION]
    assert prompt_text(own, asked) == own.render(asked, cue=True)
    assert "first rule" in prompt_text(own, [*asked, calling([{"town": "Cork"}]), result(0)], tools=TOOLS)


def test_a_raw_prompt_cannot_have_tools():
    with pytest.raises(UsageError, match="cannot have tools"):
        prompter("HERMES").prepare("Hi", GenerationOptions(raw=True, tools=TOOLS))


def test_a_template_that_needs_tools_takes_them():
    own = prompter_with(turns(head="{% for tool in tools %}{{ tool.function.name }}{% endfor %}"))
    assert prompt_text(own, [QUESTION], tools=TOOLS).startswith("tide<|turn|>user")


@pytest.mark.parametrize(
    ("name", "options", "ending", "phase"),
    [
        ("HERMES", {"reasoning_effort": "high"}, "", "start"),
        ("HERMES", {"reasoning_effort": "none"}, "<think></think>", "start"),
        ("HERMES", {"chat_template_kwargs": {"thinking": False}}, "<think></think>", "start"),
        ("QWEN_XML", {}, "<think>\n", "reasoning"),
        ("QWEN_XML", {"reasoning_effort": "none"}, "<think>\n</think>", "start"),
        ("MISTRAL", {"chat_template_kwargs": {"enable_thinking": False}}, "[THINK][/THINK]", "start"),
        ("LLAMA", {"reasoning_effort": "none"}, "", "start"),
    ],
)
def test_reasoning_is_switched_with_or_without_the_templates_help(name, options, ending, phase):
    assert after_question(name, **options) == ending
    assert prompter(name).prepare([QUESTION], GenerationOptions(**options)).reply.phase == phase


@pytest.mark.parametrize(("effort", "word"), [(None, "medium"), ("high", "high"), ("max", "high"), ("none", "low")])
def test_an_effort_becomes_one_that_the_template_knows(effort, word):
    prompt = text("HARMONY", reasoning_effort=effort)
    assert prompt.startswith(f"Reasoning: {word}<")
    assert ("analysis<|message|><|end|>" in prompt) == (effort == "none")


def test_a_variable_reaches_its_template():
    own = prompter_with(turns(cue="{{ mood }}"))
    assert prompt_text(own, [QUESTION], chat_template_kwargs={"mood": "calm"}).endswith("assistant:calm")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chat_template_kwargs": {"mood": 1}}, "'mood'"),
        ({"chat_template_kwargs": {"content": 1}}, "'content'"),
        ({"chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        ({"chat_template_kwargs": [1]}, "JSON object"),
        ({"reasoning_effort": "lots"}, "reasoning_effort must be"),
        ({"tools": [{"function": {}}]}, "a tool or a call is like"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(options, words):
    with pytest.raises(UsageError, match=words):
        text("HERMES", **options)


def test_a_request_overrules_a_servers_word_on_reasoning_and_keeps_its_other_variables():
    defaults = GenerationOptions(chat_template_kwargs={"enable_thinking": False, "mood": "calm"})
    assert defaults.template_kwargs_under({"reasoning_effort": "high"}) == {"mood": "calm"}
    assert defaults.template_kwargs_under({"chat_template_kwargs": {"mood": 1}}) == {
        "enable_thinking": False,
        "mood": 1,
    }


@pytest.mark.parametrize(
    ("name", "message", "ending", "parts"),
    [
        ("LLAMA", {"content": "At"}, "At", ("", " noon</think>!")),
        ("QWEN_XML", {"content": "At"}, "<think>\n</think>At", ("", " noon</think>!")),
        ("QWEN_XML", {"content": "<think>At"}, "<think>\nAt", (" noon", "!")),
        ("HERMES", {"content": "", "reasoning_content": "At"}, "<think>At", (" noon", "!")),
        ("HARMONY", {"content": "At"}, "<|channel|>final<|message|>At", ("", " noon</think>!")),
    ],
)
def test_a_last_message_of_the_assistants_is_continued(name, message, ending, parts):
    message = {"role": "assistant"} | message
    assert after_question(name, message, prefill=True) == ending
    reply = prompter(name).prepare([QUESTION, message], GenerationOptions(prefill=True)).reply
    reader = read(prompter(name), reply, " noon</think>!")
    assert (reader.reasoning, reader.content) == parts


def test_special_tokens_are_parsed_and_then_left_out():
    own = prompter("MISTRAL")
    reply = own.prepare([QUESTION], GenerationOptions(tools=TOOLS)).reply
    reader = read(own, reply, "[THINK]Hm.[/THINK]A<|turn|>B[TOOL_CALLS]tide[ARGS]{}[TOOL_CALLS]tide[ARGS]{")
    assert (reader.reasoning, reader.reasoning_tokens, len(reader.calls)) == ("Hm.", 5, 1)
    assert reader.text == reader.content == "AB[TOOL_CALLS]tide[ARGS]{"


def test_text_keeps_markers_that_are_not_special():
    own = prompter("HERMES")
    reader = read(own, own.prepare([QUESTION], GenerationOptions()).reply, "<think>Hm.</think>A<|turn|>B")
    assert (reader.text, reader.content) == ("<think>Hm.</think>AB", "AB")


@pytest.mark.parametrize(
    ("template", "added"),
    [
        (turns(), ["<|over|>"]),
        (turns().replace("<|over|>", "<|over|>{{ eos_token }}"), []),
        (turns().replace("<|over|>", ""), ["<|turn|>"]),
        (turns(thought="{% if m.reasoning %}{{ m.reasoning }}<|over|>{% endif %}"), []),
        (turns(f"<tool_call>{OBJECT}</tool_call>", calls="{}<|wait|>"), ["<|over|>", "<|wait|>"]),
        (TEMPLATES["HARMONY"], ["<|call|>", "<|return|>"]),
    ],
    ids=range(6),
)
def test_the_tokens_that_end_a_turn_are_found(template, added):
    own = prompter_with(template)
    listed = frozenset({own.end_token})
    assert (
        sorted(own.tokenizer.convert_ids_to_tokens(list(own.turn_ends(GenerationOptions(), listed) - listed))) == added
    )
    assert own.turn_ends(GenerationOptions(raw=True), listed) == listed


@pytest.mark.parametrize("name", ["HERMES", "DEEPSEEK_3_1", "HERMES_LIST"])
def test_an_earlier_call_whose_arguments_are_not_json_is_shown_as_it_was(name):
    turn = calling([{}])
    turn["tool_calls"][0]["function"]["arguments"] = "port=Brest"
    assert "port=Brest" in text(name, QUESTION, turn, result(0), tools=TOOLS)
