"""OpenAI's Responses API, driven by OpenAI's own client."""

import json
import re

import httpx2
import openai
import pytest
from hypothesis import given, settings
from openai.types import responses as types

from families import stock_greedy, stock_logits
from potluck.options import NamedTool
from potluck.server.api_error import ApiError
from potluck.server.dialects.events import Call, Content, Event, Reasoning
from potluck.server.dialects.openai_responses.requests import ResponseBody
from potluck.server.dialects.query import Message
from replays import FAILURE, URL, Replay, answers, ended, joined, query_of, statuses_when_damaged

pytestmark = pytest.mark.xdist_group("serve")
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "any", "input": "Hello"}
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
AGENTS = {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [ADD | {"name": "spawn"}]}


@pytest.fixture(scope="module")
def replay():
    made = Replay(httpx2, ResponseBody)
    client = openai.OpenAI(base_url=URL, api_key="key", http_client=httpx2.Client(transport=made.transport))
    made.responses = client.responses
    return made


def streamed(responses, **options):
    with responses.stream(**options) as stream:
        return stream.get_final_response()


def checked(value):
    """Against the client's own type, which it does not enforce."""
    return type(value).model_validate(value.to_dict())


def test_a_response_is_that_of_stock_transformers(server, stock):
    prompt, responses = server.tokens([{"role": "system", "content": "Be terse."}, *HELLO]), server.client.responses
    expected = server.text(stock_greedy(stock("llama"), prompt, 12))
    best = stock_logits(stock("llama"), prompt)[-1].log_softmax(0).topk(2).values.tolist()
    options = ASK | {"instructions": "Be terse.", "temperature": 0, "max_output_tokens": 12, "top_logprobs": 2}
    whole, events = responses.create(**options), list(responses.create(**options, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected
    assert events[-1].type == "response.incomplete"
    for response in map(checked, [whole, events[-1].response]):
        assert (response.output_text, response.incomplete_details.reason) == (expected, "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (len(prompt), 12)
        scores = response.output[0].content[0].logprobs
        assert ([one.logprob for one in scores[0].top_logprobs], len(scores)) == (pytest.approx(best, abs=1e-3), 12)
    assert response.usage.input_tokens_details.cached_tokens == len(prompt) - 1
    assert responses.input_tokens.count(**ASK, instructions="Be terse.").input_tokens == len(prompt)


def test_a_tool_makes_a_round_trip(server):
    responses = server.client.responses
    count = responses.input_tokens.count(**ASK, tools=[ADD]).input_tokens
    with server.saying('<tool_call>{"name": "add", "arguments": {"a": 7}}</tool_call><|end|>', count):
        (call,) = streamed(responses, **ASK, tools=[ADD]).output
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 7})
    items = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "8"}]
    with server.saying("It is 8.<|end|>", responses.input_tokens.count(input=items, tools=[ADD]).input_tokens):
        response = responses.create(model="any", input=items, tools=[ADD])
    assert (response.output_text, response.status) == ("It is 8.", "completed")


def test_an_answer_follows_a_schema(server):
    text = {"format": {"type": "json_schema", "name": "number", "schema": {"enum": [17, 71]}}}
    assert streamed(server.client.responses, **ASK, text=text, reasoning={"effort": "none"}).output_text in ("17", "71")


def test_errors_have_openais_form(server):
    stranger, responses = server.client.with_options(api_key="wrong").responses, server.client.responses
    bad_schema = {"format": {"type": "json_schema", "name": "bad", "schema": {"type": "colour"}}}
    for call, status, words in [
        (lambda: stranger.create(**ASK), 401, "key"),
        (lambda: stranger.input_tokens.count(**ASK), 401, "key"),
        (lambda: responses.create(**ASK, previous_response_id="resp_1"), 400, "previous_response_id: .*whole"),
        (lambda: responses.create(model="any", input=[]), 400, "input"),
        (lambda: responses.retrieve("resp_1"), 404, "POST /v1/responses"),
        (lambda: streamed(responses, **ASK, text=bad_schema), 400, "colour"),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            call()
        assert caught.value.status_code == status
        assert re.search(words, caught.value.body["message"])


def test_a_stream_has_every_event_in_order(replay):
    parts = [Reasoning("Hm."), Content("Hi"), Call("1", "agents__spawn", "{}")]
    replay.events = [None, Event(0, parts), ended("tool_calls")]
    events = [checked(event) for event in replay.responses.create(**ASK, tools=[ADD, AGENTS], stream=True)]
    expected = """
        created in_progress in_progress
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done
        completed
    """
    assert [event.type for event in events] == [f"response.{name}" for name in expected.split()]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-2].item.namespace, events[-2].item.name) == ("agents", "spawn")


@settings(max_examples=20)
@given(answers())
def test_a_stream_adds_up_to_the_whole_response_and_that_converts_back(replay, events):
    replay.events, answer = events, joined(events)
    for response in replay.responses.create(**ASK), streamed(replay.responses, **ASK):
        assert response.output_text == answer.content
        replay.responses.create(model="any", input=[*response.output, *HELLO])
        texts = ["\n".join(part.text for part in answer.parts if type(part) is kind) for kind in (Content, Reasoning)]
        calls = tuple(Call(f"call_{call.id}", call.name, call.arguments) for call in answer.calls)
        assert replay.query.messages[:-1] == ([Message("assistant", *texts, calls)] if answer.parts else [])


def test_a_failure_ends_a_stream(replay):
    replay.events, seen = [Event(0, [Content("Hi")]), FAILURE], []
    with pytest.raises(openai.APIError, match="no members"), replay.responses.stream(**ASK) as stream:
        seen.extend(stream)
    assert (seen[-1].type, checked(seen[-1].response).error.message) == ("response.failed", FAILURE.message)


def test_a_coding_agents_request_is_converted():
    body = {
        "model": "any",
        "instructions": "You code.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask first."}]},
            *HELLO,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": None},
            {"type": "function_call", "call_id": "1", "namespace": "agents", "name": "spawn", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "done"}]},
        ],
        "tools": [ADD | {"strict": False}, AGENTS, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"thread_id": "thread"},
    }
    assert statuses_when_damaged(ResponseBody, body) == {200, 400}
    query = query_of(ResponseBody, body)
    assert query.messages == [
        Message("system", "You code.\nAsk first."),
        Message("user", "Hello"),
        Message("assistant", "", "Hm.", (Call("1", "agents__spawn", "{}"),)),
        Message("tool", "done", call_id="1"),
    ]
    offered = [(one["function"]["name"], one["function"]["description"]) for one in query.options["tools"]]
    assert offered == [("add", ""), ("agents__spawn", "Helpers.")]
    assert (query.options["parallel_tool_calls"], query.top_scores) == (False, None)


@pytest.mark.parametrize(
    ("fields", "option", "expected"),
    [
        ({"reasoning": {"effort": "low"}}, "reasoning_effort", "low"),
        ({"text": {"format": {"type": "json_object"}}}, "schema", {"type": "object"}),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"enum": [1]}}}}, "schema", {"enum": [1]}),
        ({"tool_choice": "required"}, "tool_choice", "required"),
        ({"tool_choice": {"type": "function", "name": "add"}}, "tool_choice", NamedTool("add")),
    ],
)
def test_options_are_converted(fields, option, expected):
    assert query_of(ResponseBody, ASK | fields).options[option] == expected


def test_only_allowed_tools_are_offered():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "add"}]}
    options = query_of(ResponseBody, ASK | {"tools": [AGENTS, ADD | {"strict": True}], "tool_choice": choice}).options
    assert [(one["function"]["name"], one["function"]["strict"]) for one in options["tools"]] == [("add", True)]
    assert options["tool_choice"] == "required"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "'input_image'"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0.*'item_reference'"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.*'web_search'"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools.0.*'custom'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.*'file_search'"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, words):
    with pytest.raises(ApiError) as caught:
        query_of(ResponseBody, ASK | fields)
    assert re.search(words, caught.value.message)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [ADD | {"parameters": {"maximum": float("inf")}}]}, "NaN or infinite"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "add"}]}}, "'add' is not"),
    ],
)
def test_tools_that_make_no_sense_are_refused(server, fields, words):
    status, reply = server.ask("/v1/responses", ASK | fields | {"max_output_tokens": 1})
    assert status == 400
    assert words in reply["error"]["message"]


def test_a_top_p_of_zero_is_greedy(server):
    greedy, narrow = (
        server.client.responses.create(**ASK, max_output_tokens=4, **one).output_text
        for one in ({"temperature": 0}, {"temperature": 2, "top_p": 0})
    )
    assert narrow == greedy


def test_each_of_the_clients_fields_has_been_considered():
    known = {*ResponseBody.model_fields, *ResponseBody.ignored, *ResponseBody.neutral}
    theirs = types.response_create_params.ResponseCreateParamsStreaming.__annotations__
    assert theirs.keys() - known == {"moderation", "prompt"}
