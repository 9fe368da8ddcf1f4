"""Anthropic's Messages API, driven by Anthropic's own client."""

import re

import anthropic
import httpx2
import pytest
from anthropic.types.beta import message_create_params as beta_params
from hypothesis import given, settings

from families import stock_greedy
from potluck.options import NamedTool
from potluck.server.api_error import ApiError
from potluck.server.dialects.anthropic.requests import MessagesBody
from potluck.server.dialects.events import Call, Content, Event, Reasoning
from potluck.server.dialects.query import Message
from replays import FAILURE, URL, Replay, answers, ended, joined, query_of, statuses_when_damaged

pytestmark = pytest.mark.xdist_group("serve")
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "any", "max_tokens": 12, "messages": HELLO}
GREEDY = ASK | {"extra_body": {"temperature": 0}}
ADD = {"name": "add", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="key", max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def replay():
    made = Replay(httpx2, MessagesBody)
    made.client = anthropic.Anthropic(base_url=URL, api_key="key", http_client=httpx2.Client(transport=made.transport))
    return made


def streamed(client, **options):
    with client.messages.stream(**options) as stream:
        return stream.get_final_message()


def blocks(message):
    """Checked against the client's own types, which it does not enforce."""
    checked = anthropic.types.Message.model_validate(message.model_dump(warnings=False))
    return [block.model_dump(exclude_none=True) for block in checked.content]


def text_block(text):
    return {"type": "text", "text": text}


def test_a_message_is_that_of_stock_transformers_and_its_prompt_is_counted_and_cached(server, client, stock):
    prompt = server.tokens([{"role": "system", "content": "Be\nbrief."}, *HELLO])
    expected = server.text(stock_greedy(stock("llama"), prompt, 12))
    system = [text_block("Be"), text_block("brief.") | CACHED]
    whole, again = client.messages.create(**GREEDY, system=system), streamed(client, **GREEDY, system=system)
    for message in whole, again:
        assert (blocks(message), message.stop_reason) == ([text_block(expected)], "max_tokens")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(prompt)
        assert message.usage.output_tokens == 12
    assert again.usage.cache_read_input_tokens == len(prompt) - 1
    assert client.messages.count_tokens(model="any", system=system, messages=HELLO).input_tokens == len(prompt)


def test_a_stop_sequence_is_named(server, client):
    with server.saying("one; two", len(server.tokens(HELLO))):
        message = streamed(client, **GREEDY, stop_sequences=["!", "; "])
    assert (blocks(message), message.stop_reason, message.stop_sequence) == ([text_block("one")], "stop_sequence", "; ")


def test_a_tool_makes_a_round_trip(server, client):
    count = client.messages.count_tokens(model="any", messages=HELLO, tools=[ADD]).input_tokens
    with server.saying('<tool_call>{"name": "add", "arguments": {"a": 7}}</tool_call><|end|>', count):
        message = streamed(client, **GREEDY | {"max_tokens": 99}, tools=[ADD])
    (use,) = message.content
    assert (use.name, use.input, message.stop_reason) == ("add", {"a": 7}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "8"}
    chat = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    count = client.messages.count_tokens(model="any", messages=chat, tools=[ADD]).input_tokens
    with server.saying("It is 8.<|end|>", count):
        message = client.messages.create(**GREEDY | {"messages": chat}, tools=[ADD])
    assert (blocks(message), message.stop_reason) == ([text_block("It is 8.")], "end_turn")


def test_thinking_comes_before_the_text(server, client):
    ask = {"model": "any", "messages": HELLO, "thinking": {"type": "adaptive"}}
    with server.saying("<think>Hm</think>So<|end|>", client.messages.count_tokens(**ask).input_tokens):
        thought, said = streamed(client, **ask, max_tokens=99).content
    assert (thought.thinking, said.text) == ("Hm", "So")


def test_an_answer_follows_a_schema_or_continues_a_message(server, client, stock):
    config = {"format": {"type": "json_schema", "schema": {"enum": [17, 71]}}}
    assert client.messages.create(**ASK, output_config=config).content[0].text in ("17", "71")
    prompt = server.tokens(HELLO) + server.tokenizer.encode("Well")
    message = client.messages.create(**GREEDY | {"messages": [*HELLO, {"role": "assistant", "content": "Well"}]})
    assert message.content[0].text == server.text(stock_greedy(stock("llama"), prompt, message.usage.output_tokens))


def test_a_silence_gets_pings(server, client):
    with server.having("impatient"), server.having("hold"):
        lines = client.messages.create(**ASK, stream=True).response.iter_lines()
        names = (line for line in lines if line.startswith("event"))
        assert [next(names), next(names)] == ["event: message_start", "event: ping"]
    assert list(names)[-1] == "event: message_stop"


def test_no_tokens_only_warm_the_cache(server, client):
    ask = GREEDY | {"messages": [{"role": "user", "content": "Warm"}]}
    warming = client.messages.create(**ask | {"max_tokens": 0})
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(**ask).usage.input_tokens == 1


def test_models_have_anthropics_form(client):
    (model,) = client.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()) == client.models.retrieve("tiny")
    assert (model.id, model.max_input_tokens) == ("tiny", 256)


def test_errors_have_anthropics_form(client):
    stranger, long = client.with_options(api_key="wrong"), [{"role": "user", "content": "a" * 300}]
    bad_schema = {"format": {"type": "json_schema", "schema": {"type": "colour"}}}
    for call, status, kind, words in [
        (lambda: stranger.messages.create(**ASK), 401, "authentication_error", "key"),
        (lambda: stranger.messages.count_tokens(model="any", messages=HELLO), 401, "authentication_error", "key"),
        (stranger.models.list, 401, "authentication_error", "key"),
        (lambda: client.models.retrieve("other"), 404, "not_found_error", "only tiny"),
        (client.messages.batches.list, 404, "not_found_error", "POST /v1/messages"),
        (lambda: streamed(client, **ASK | {"messages": long}), 400, "invalid_request_error", "prompt is too long"),
        (lambda: streamed(client, **ASK, output_config=bad_schema), 400, "invalid_request_error", "colour"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            call()
        assert (caught.value.status_code, caught.value.body["error"]["type"]) == (status, kind)
        assert words in anthropic.types.ErrorResponse.model_validate(caught.value.body).error.message


@settings(max_examples=25)
@given(answers())
def test_a_stream_adds_up_to_the_whole_message_and_that_converts_back(replay, events):
    replay.events, answer = events, joined(events)
    for display in "summarized", "omitted":
        options = ASK | {"thinking": {"type": "adaptive", "display": display}}
        whole, message = replay.client.messages.create(**options), streamed(replay.client, **options)
        assert blocks(whole) == blocks(message)
        assert (whole.stop_reason, whole.usage.input_tokens) == (message.stop_reason, message.usage.input_tokens)
        shown = "".join(block.thinking for block in message.content if block.type == "thinking")
        assert shown == (answer.reasoning if display == "summarized" else "")
        replay.client.messages.create(**ASK | {"messages": [{"role": "assistant", "content": message.content}, *HELLO]})
        calls = tuple(Call(f"toolu_{call.id}", call.name, call.arguments) for call in answer.calls)
        assert replay.query.messages[0] == Message("assistant", answer.content, answer.reasoning, calls)


def test_thinking_is_left_out_unless_it_is_asked_for(replay):
    replay.events = [Event(0, [Reasoning("Hm."), Content("Hi")]), ended()]
    assert blocks(streamed(replay.client, **ASK)) == blocks(replay.client.messages.create(**ASK)) == [text_block("Hi")]


def test_a_full_context_and_a_failure_are_told_apart_from_max_tokens(replay):
    replay.events = [ended("length", new_tokens=5)]
    assert streamed(replay.client, **ASK).stop_reason == "model_context_window_exceeded"
    replay.events = [Event(0, [Content("Hi")]), None, FAILURE]
    with pytest.raises(anthropic.APIStatusError, match="no members"):
        streamed(replay.client, **ASK)


def test_a_coding_agents_request_is_converted():
    use = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}, "caller": {"type": "direct"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text_block("no")], "is_error": True}
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "x"},
    }
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "another server's"}
    body = {
        "model": "claude",
        "max_tokens": 32000,
        "stream": True,
        "metadata": {"user_id": "me"},
        "safeguards": [{"type": "dangerous_tool_use", "classifier_context": {}}],
        "system": [text_block("x-anthropic-billing-header: cch=1fdf3;"), text_block("You code.") | CACHED],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tools": [ADD | CACHED | {"description": "Adds.", "eager_input_streaming": True, "input_examples": [{"a": 1}]}],
        "messages": [
            *HELLO,
            {"role": "system", "content": "Once.", "clear_at": "next_user_message"},
            {"role": "user", "content": [document]},
            {"role": "assistant", "content": [thinking, {"type": "redacted_thinking", "data": "?"}, use]},
            {"role": "user", "content": [text_block("Again"), result | CACHED]},
        ],
    }
    assert statuses_when_damaged(MessagesBody, body) == {200, 400}
    query = query_of(MessagesBody, body)
    assert query.messages == [
        Message("system", "You code."),
        Message("user", "Hello\nNotes\nx"),
        Message("assistant", "", "Hm.", (Call("toolu_1", "add", '{"a": 1}'),)),
        Message("tool", "Error: no", call_id="toolu_1"),
        Message("user", "Again"),
    ]
    function = {"name": "add", "description": 'Adds.\nExample: {"a": 1}', "parameters": {"type": "object"}}
    assert query.options["tools"] == [{"type": "function", "function": function}]
    assert (query.options["reasoning_effort"], query.stream, query.prefill) == ("high", True, False)


@pytest.mark.parametrize(
    ("keep", "expected"), [("all", "abc"), ({"type": "thinking_turns", "value": 2}, "bc"), (None, "c")]
)
def test_old_thinking_is_cleared_on_request(keep, expected):
    messages = []
    for text in "abc":
        messages += [
            *HELLO,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": text}, text_block("Hi")]},
        ]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    query = query_of(MessagesBody, ASK | {"messages": messages + HELLO, "context_management": {"edits": edits}})
    assert "".join(message.reasoning for message in query.messages) == expected


@pytest.mark.parametrize(
    ("fields", "option", "expected"),
    [
        ({}, "reasoning_effort", "none"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "reasoning_effort", "max"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "reasoning_effort", "low"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"enum": [1]}}}}, "schema", {"enum": [1]}),
        ({"output_format": {"type": "json_schema", "schema": {"enum": [1]}}}, "schema", {"enum": [1]}),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "required"),
        ({"tool_choice": {"type": "tool", "name": "add"}}, "tool_choice", NamedTool("add")),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "parallel_tool_calls", False),
        ({"top_k": 3}, "top_k", 3),
    ],
)
def test_options_are_converted(fields, option, expected):
    assert query_of(MessagesBody, ASK | fields).options[option] == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "", "content": [IMAGE]}]}
                ]
            },
            "'image'",
        ),
        ({"messages": [{"role": "user", "content": [IMAGE | {"type": "document"}]}]}, "document.source.*'base64'"),
        ({"messages": [{"role": "assistant", "content": [{"type": "thinking", "signature": "potluck:?"}]}]}, "damaged"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.*'web_search_20250305'"),
        ({"tools": [ADD | {"defer_loading": True}]}, "tools.0.defer_loading"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"max_tokens": None}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, words):
    with pytest.raises(ApiError) as caught:
        query_of(MessagesBody, ASK | fields)
    assert re.search(words, caught.value.message)


def test_each_of_the_clients_fields_has_been_considered():
    known = {*MessagesBody.model_fields, *MessagesBody.ignored, *MessagesBody.neutral}
    headers, refused = {"betas", "user_profile_id", "workspace_id"}, {"compaction", "container", "thread"}
    assert beta_params.MessageCreateParamsStreaming.__annotations__.keys() - known == headers | refused
