"""Ollama's API, driven by Ollama's own client."""

import contextlib
import json
import re

import httpx
import ollama
import pytest
import torch
import transformers
from hypothesis import given, settings

from families import stock_greedy, stock_logits
from potluck.server.api_error import ApiError
from potluck.server.dialects.events import Call, Content, Event
from potluck.server.dialects.ollama.options import Options
from potluck.server.dialects.ollama.requests import ChatBody, GenerateBody, RawGenerateBody
from potluck.server.dialects.query import Message
from replays import FAILURE, URL, Replay, answers, joined, query_of, statuses_when_damaged

pytestmark = pytest.mark.xdist_group("serve")
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "num_predict": 12}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def connect(server, key):
    return ollama.Client(server.url.removesuffix("/v1"), headers={"Authorization": f"Bearer {key}"}, timeout=120)


@pytest.fixture(scope="module")
def client(server):
    with connect(server, "key") as made:
        yield made


@pytest.fixture(scope="module")
def replay():
    made = Replay(httpx, ChatBody)
    made.client = ollama.Client(URL, transport=made.transport)
    return made


def test_a_chat_and_a_prompt_are_those_of_stock_transformers(server, client, stock):
    chat = [{"role": "system", "content": "Be terse."}, *HELLO]
    prompt = server.tokens(chat)
    tokens = stock_greedy(stock("llama"), prompt, 12)
    whole = client.chat("any", chat, options=GREEDY, logprobs=True, top_logprobs=2)
    chunks = list(client.generate("any", "Hello", system="Be terse.", options=GREEDY, stream=True))
    assert whole.message.content == "".join(chunk.response for chunk in chunks) == server.text(tokens)
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    for last in whole, chunks[-1]:
        assert (last.done_reason, last.prompt_eval_count, last.eval_count) == ("length", len(prompt), 12)
    best = stock_logits(stock("llama"), prompt)[-1].log_softmax(0).topk(2).values.tolist()
    assert [one.logprob for one in whole.logprobs[0].top_logprobs] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(("last_n", "window"), [(0, slice(0)), (2, slice(-2, None)), (-1, slice(None))])
def test_a_raw_prompt_is_penalised_over_its_last_tokens(server, client, stock, last_n, window):
    tokens, penalise = server.tokenizer.encode("Hello"), transformers.RepetitionPenaltyLogitsProcessor(0.3)
    for _ in range(12):
        seen = torch.tensor([tokens[window]], dtype=torch.long)
        tokens.append(int(penalise(seen, stock_logits(stock("llama"), tokens)[-1:]).argmax()))
    options = GREEDY | {"repeat_penalty": 0.3, "repeat_last_n": last_n}
    assert client.generate("any", "Hello", raw=True, options=options).response == server.text(tokens[5:])


def test_a_tool_makes_a_round_trip(server, client):
    count = client.chat("any", HELLO, tools=[ADD], options={"num_predict": 1}).prompt_eval_count
    with server.saying('<tool_call>{"name": "add", "arguments": {"a": 7}}</tool_call><|end|>', count):
        reply = client.chat("any", HELLO, tools=[ADD])
    (call,) = reply.message.tool_calls
    assert (call.function.name, call.function.arguments, reply.done_reason) == ("add", {"a": 7}, "stop")
    chat = [*HELLO, reply.message, {"role": "tool", "content": "8", "tool_name": "add"}]
    expected = len(server.tokens([*HELLO, reply.message.model_dump(), chat[-1]], tools=[ADD]))
    assert client.chat("any", chat, tools=[ADD], options={"num_predict": 1}).prompt_eval_count == expected


def test_an_answer_follows_a_schema(client):
    assert client.generate("any", "Hello", format={"enum": [17, 71]}, think=False).response in ("17", "71")


def test_front_ends_can_list_show_and_load_the_model(server, client):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("tiny:latest")
    assert listed.model == running.model == "tiny:latest"
    assert listed.size > 0
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == running.context_length == 256
    assert (shown.capabilities, shown.details.family) == (["completion", "tools", "thinking"], "llama")
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.ask("/api/version")[1]["version"])
    server.passes()
    loads = [client.generate("tiny"), *client.chat("tiny", [], stream=True, keep_alive=-1)]
    assert ([(one.done, one.done_reason) for one in loads], server.passes()) == ([(True, "load")] * 2, [])


def test_a_reply_is_streamed_unless_that_is_turned_off(server):
    with contextlib.closing(server.send("/api/chat", {"messages": HELLO, "options": GREEDY})) as connection:
        response = connection.getresponse()
        assert response.getheader("Content-Type") == "application/x-ndjson"
        assert [json.loads(line)["done"] for line in response][-2:] == [False, True]


def test_a_silence_gets_empty_lines(server, client):
    with server.having("impatient"), server.having("hold"):
        chunks = client.generate("any", "Hello", options=GREEDY, stream=True)
        first = next(chunks)
    assert (first.response, first.done, list(chunks)[-1].done) == ("", False, True)


def test_errors_have_ollamas_form(server, client):
    with connect(server, "wrong") as stranger:
        for call, status, words in [
            (lambda: stranger.chat("any", HELLO), 401, "key"),
            (lambda: stranger.generate("any"), 401, "key"),
            (lambda: stranger.show("any"), 401, "key"),
            (stranger.list, 401, "key"),
            (stranger.ps, 401, "key"),
            (lambda: client.embed("any", "Hello"), 404, "POST /api/chat"),
            (lambda: client.generate("any", "Hello", system="Hi", raw=True), 400, "system"),
            (lambda: list(client.chat("any", HELLO, format={"type": "colour"}, stream=True)), 400, "colour"),
        ]:
            with pytest.raises(ollama.ResponseError) as caught:
                call()
            assert (caught.value.status_code, type(caught.value.error)) == (status, str)
            assert words in caught.value.error
    assert server.ask("/api/version", Authorization="")[0] == 401


@settings(max_examples=25)
@given(answers())
def test_a_stream_adds_up_to_the_whole_reply(replay, events):
    replay.events, answer = events, joined(events)
    for chunks in [replay.client.chat("any", HELLO)], list(replay.client.chat("any", HELLO, stream=True)):
        messages = [chunk.message for chunk in chunks]
        assert "".join(one.content for one in messages) == answer.content
        assert "".join(one.thinking or "" for one in messages) == answer.reasoning
        arguments = [call.function.arguments for one in messages for call in one.tool_calls or ()]
        assert arguments == [json.loads(call.arguments) for call in answer.calls]
        assert (chunks[-1].done_reason, chunks[-1].eval_duration) == ("stop", 250_000_000)


def test_a_failure_ends_a_stream(replay):
    replay.events = [Event(0, [Content("Hi")]), None, FAILURE]
    with pytest.raises(ollama.ResponseError, match="no members"):
        list(replay.client.chat("any", HELLO, stream=True))


def test_a_chat_is_converted_without_an_empty_last_turn():
    said = {"role": "assistant", "thinking": "Hm.", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    result = {"role": "tool", "content": "8", "tool_name": "add", "images": [], "timestamp": 1}
    query = query_of(ChatBody, {"messages": [said, result, {"role": "assistant"}], "num_predict": 1000, "metadata": {}})
    assert query.messages == [
        Message("assistant", "", "Hm.", (Call("", "add", "{}"),)),
        Message("tool", "8", name="add"),
    ]
    assert not query.prefill
    assert statuses_when_damaged(ChatBody, {"messages": [said, result], "tools": [ADD], "think": True}) == {200, 400}


def test_a_front_ends_defaults_are_accepted():
    options = {"mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5, "num_ctx": 2048, "num_gpu": -1, "tfs_z": 1}
    options |= {"num_predict": -1, "seed": -1, "stop": [""], "temperature": None, "top_k": 40, "repeat_penalty": 1.1}
    body = {"model": "any", "prompt": "Hi", "options": options, "keep_alive": "5m", "format": "", "images": []}
    assert statuses_when_damaged(GenerateBody, body) == {200, 400}
    query = query_of(GenerateBody, body | {"suffix": "", "template": "", "system": "", "context": None})
    given = {name: value for name, value in query.options.items() if value is not None}
    assert given == {"top_k": 40, "repetition_penalty": 1.1, "penalty_window": 64}
    assert query.messages == [Message("user", "Hi")]


@pytest.mark.parametrize(
    ("fields", "option", "expected"),
    [
        ({"think": False}, "reasoning_effort", "none"),
        ({"think": True}, "reasoning_effort", "medium"),
        ({"think": "high"}, "reasoning_effort", "high"),
        ({"format": "json"}, "schema", {"type": "object"}),
        ({"format": {"enum": [1]}}, "schema", {"enum": [1]}),
        ({"options": {"seed": 0}}, "seed", 0),
        ({"options": {"min_p": 0.5}}, "min_p", 0.5),
    ],
)
def test_options_are_converted(fields, option, expected):
    assert query_of(ChatBody, {"messages": HELLO} | fields).options[option] == expected


def test_a_bare_template_or_none_makes_a_prompt_raw():
    assert query_of(GenerateBody, {"prompt": "Hi", "template": "{{ .Prompt }}"}).texts == ["Hi"]
    assert query_of(RawGenerateBody, {"prompt": "Hi"}).texts == ["Hi"]


@pytest.mark.parametrize(
    ("kind", "fields", "name"),
    [
        (ChatBody, {"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages.0.images"),
        (ChatBody, {"options": {"mirostat": 2}}, "options.mirostat"),
        (ChatBody, {"options": {"typical_p": 0.5}}, "options.typical_p"),
        (ChatBody, {"format": "yaml"}, "format"),
        (GenerateBody, {"images": ["AAAA"]}, "images"),
        (GenerateBody, {"suffix": "end"}, "suffix"),
        (GenerateBody, {"context": [1]}, "context"),
        (GenerateBody, {"template": "{{ .System }}"}, "template"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kind, fields, name):
    with pytest.raises(ApiError) as caught:
        query_of(kind, fields)
    assert caught.value.message.startswith(f"{name}: ")


@pytest.mark.parametrize(
    ("theirs", "ours", "refused"),
    [
        (ollama.Options, Options, set()),
        (ollama._types.ChatRequest, ChatBody, set()),
        (ollama._types.GenerateRequest, GenerateBody, {"width", "height", "steps"}),
    ],
)
def test_each_of_the_clients_fields_has_been_considered(theirs, ours, refused):
    assert theirs.model_fields.keys() - {*ours.model_fields, *ours.ignored, *ours.neutral} == refused
