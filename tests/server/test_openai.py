"""The fields of OpenAI's chat and completions, through OpenAI's own client."""

import contextlib
import http.client
import json

import openai
import pytest
import torch
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params

from families import stock_greedy, stock_logits
from potluck.options import NamedTool
from potluck.server.api_error import ApiError
from potluck.server.bodies import parse_body
from potluck.server.dialects.dialect import Start
from potluck.server.dialects.events import Call
from potluck.server.dialects.openai.requests import ChatBody, CompletionBody
from potluck.server.dialects.query import Message

pytestmark = [pytest.mark.xdist_group("serve"), pytest.mark.filterwarnings("ignore:deprecated")]
GREEDY = {"model": "any", "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
ADD, SUBTRACT = ({"type": "function", "function": {"name": name}} for name in ("add", "subtract"))
HONOURED = {
    "messages": [{"role": "user", "content": "Other"}],
    "prompt": [1, 2],
    "echo": True,
    "frequency_penalty": 1,
    "logit_bias": {"1": 1},
    "logprobs": 1,
    "max_completion_tokens": 3,
    "max_tokens": 3,
    "n": 2,
    "parallel_tool_calls": False,
    "presence_penalty": 1,
    "reasoning_effort": "low",
    "response_format": {"type": "json_object"},
    "seed": 1,
    "stop": "a",
    "stream": True,
    "stream_options": {"include_usage": True},
    "temperature": 1,
    "tool_choice": "none",
    "tools": [ADD],
    "top_p": 0.5,
}
IGNORED = {
    "metadata": {"a": "b"},
    "model": "other",
    "prediction": {"type": "content", "content": "Hi"},
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "me",
    "service_tier": "flex",
    "store": True,
    "user": "me",
}
REFUSED = {
    "audio": {"format": "wav", "voice": "ash"},
    "best_of": 2,
    "function_call": {"name": "add"},
    "functions": [{"name": "add"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "suffix": "end",
    "verbosity": "low",
    "web_search_options": {},
}


def parsed(kind, body):
    return parse_body(bytearray(json.dumps(body).encode()), kind)


def chat_query(**fields):
    return parsed(ChatBody, {"messages": HELLO} | fields).query()


@pytest.mark.parametrize(
    ("kind", "params", "least"),
    [(ChatBody, chat_params, {"messages": HELLO}), (CompletionBody, completion_params, {"prompt": "Hi"})],
)
def test_every_field_of_the_client_is_honoured_ignored_or_refused_by_name(kind, params, least):
    def meaning(**fields):
        body = parsed(kind, least | fields)
        return body.query(), len(list(body.writer(Start("model", [])).closing()))

    for name in params.CompletionCreateParamsStreaming.__annotations__:
        if name in REFUSED:
            with pytest.raises(ApiError) as refusal:
                meaning(**{name: REFUSED[name]})
            assert (refusal.value.status, refusal.value.param) == (400, name)
        elif name in IGNORED:
            assert meaning(**{name: IGNORED[name]}) == meaning(), name
        elif name == "top_logprobs":
            assert meaning(logprobs=True, top_logprobs=2) != meaning(logprobs=True)
        else:
            assert meaning(**{name: HONOURED[name]}) != meaning(), name


def test_choices_of_tools_and_formats_become_options():
    def options(**fields):
        return chat_query(tools=[ADD, SUBTRACT], **fields).options

    assert options(tool_choice=ADD)["tool_choice"] == NamedTool("add")
    allowed = options(tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ADD]}})
    assert (allowed["tool_choice"], allowed["tools"]) == ("required", [ADD])
    with pytest.raises(ApiError) as refusal:
        chat_query(tools=[ADD], tool_choice=SUBTRACT)
    assert refusal.value.message == "tool_choice: 'subtract' is not among the tools."

    described = {"type": "json_schema", "json_schema": {"name": "word", "strict": True, "schema": {"type": "string"}}}
    formats = [{"type": "text"}, {"type": "json_object"}, described]
    assert [options(response_format=one)["schema"] for one in formats] == [None, {"type": "object"}, {"type": "string"}]


def test_a_schema_in_the_place_of_its_wrapper_is_refused():
    with pytest.raises(ApiError) as refusal:
        chat_query(response_format={"type": "json_schema", "json_schema": {"name": "a", "required": ["a"]}})
    assert refusal.value.param == "response_format.json_schema.required"


def test_a_message_keeps_its_reasoning_and_calls_and_loses_nothing_unsaid():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call], "annotations": []},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "reasoning": "So"},
        {"role": "assistant", "refusal": "Never", "audio": None},
    ]
    assert chat_query(messages=messages).messages == [
        Message("assistant", "", "Hm", [Call("1", "add", "{}")]),
        Message("assistant", "No", "So", []),
        Message("assistant", "Never", "", []),
    ]
    for key, value in (("function_call", {"name": "add"}), ("audio", {"id": "1"}), ("images", ["a"])):
        with pytest.raises(ApiError) as refusal:
            chat_query(messages=[{"role": "assistant", key: value}])
        assert key in refusal.value.message


def test_token_ids_are_a_prompt(server, stock):
    prompts = [server.tokenizer.encode(text) for text in ("Hi", "Some")]
    texts = [server.text(stock_greedy(stock("llama"), one, 4)) for one in prompts]
    assert [one.text for one in server.complete(prompt=prompts, max_tokens=4, **GREEDY).choices] == texts
    assert server.complete(prompt=prompts[0], max_tokens=4, echo=True, **GREEDY).choices[0].text == "Hi" + texts[0]
    for wrong, words in (([-1], "the token -1"), ([10**30], "the token 1"), ([1] * 999, "context"), ([[]], "prompt")):
        with pytest.raises(openai.BadRequestError, match=words):
            server.complete(prompt=wrong, **GREEDY)


def test_a_bias_and_penalties_reach_the_sampler(server):
    (a,), (b,) = map(server.tokenizer.encode, "ab")
    biased = {"prompt": "Hi", "max_tokens": 4, "logit_bias": {str(a): 100}} | GREEDY
    assert server.complete(**biased).choices[0].text == "aaaa"
    biased["logit_bias"][str(b)] = 50
    assert server.complete(**biased, extra_body={"repetition_penalty": 9}).choices[0].text[:2] == "ab"


def test_usage_counts_the_cached_tokens(server):
    chat = [{"role": "user", "content": "Count what is cached. " * 3}]
    first, second = (server.chat(messages=chat, max_tokens=1, **GREEDY).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 20
    assert second.prompt_tokens_details.cached_tokens == second.prompt_tokens - 1


@pytest.mark.parametrize("header", ["Authorization", "x-api-key"])
def test_the_key_is_taken_from_either_header(server, header):
    scheme = "Bearer " if header == "Authorization" else ""
    wrong = {"Authorization": "Bearer other", "x-api-key": "other"}
    assert server.ask("/v1/models", **wrong | {header: f"{scheme}key"})[0] == 200
    assert server.ask("/v1/models", **wrong | {header: scheme})[0] == 401


@pytest.mark.parametrize(("stream", "sign"), [(True, b": working\n\n"), (False, b" ")])
def test_a_silence_gets_keep_alives(server, stream, sign):
    body = {"prompt": "Hi", "max_tokens": 2, "stream": stream} | GREEDY
    with server.having("impatient"), contextlib.ExitStack() as stack:
        with server.having("hold"):
            response = stack.enter_context(contextlib.closing(server.send("/v1/completions", body))).getresponse()
            assert (response.status, response.read(2 * len(sign))) == (200, 2 * sign)
        rest = response.read()
    assert rest.endswith(b"[DONE]\n\n") if stream else json.loads(rest)["usage"]["completion_tokens"] == 2


def test_a_whole_reply_that_fails_after_its_status_is_cut_off(server):
    with server.having("impatient"), server.having("script", "not JSON"), contextlib.ExitStack() as stack:
        with server.having("hold"):
            connection = stack.enter_context(contextlib.closing(server.send("/v1/completions", {"prompt": "Hi"})))
            response = connection.getresponse()
        with pytest.raises(http.client.IncompleteRead) as cut:
            response.read()
    assert b"JSONDecodeError" in cut.value.partial


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_the_log_probabilities_of_stock_transformers(server, stock, stream):
    text = "Café au lait"
    tokens = server.tokenizer.encode(text)
    truth = stock_logits(stock("llama"), tokens)[:-1].log_softmax(1)
    for _ in range(2):  # the second time, the prefix cache has the prompt
        reply = server.complete(prompt=text, echo=True, logprobs=1, max_tokens=0, stream=stream, **GREEDY)
        (choice,) = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        first, *own = choice.logprobs.token_logprobs
        no_top, *tops = choice.logprobs.top_logprobs
        assert (choice.text, choice.finish_reason, first, no_top) == (text, "length", None, None)
        expected = truth[range(len(truth)), tokens[1:]], truth.amax(1)
        found = torch.tensor(own), torch.tensor([max(top.values()) for top in tops])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert choice.logprobs.text_offset == [0, 1, 2, 3, 3, *range(4, 12)]


def test_an_echo_scores_the_end_token_as_lm_eval_drops_the_last_score(server):
    prompts = [server.tokenizer.encode(f"{number:03}") for number in range(40)]
    with server.saying("<|end|>", 3):
        reply = server.complete(prompt=prompts, echo=True, logprobs=1, max_tokens=1, **GREEDY)
    assert [one.logprobs.tokens for one in reply.choices] == [[*f"{number:03}", "<|end|>"] for number in range(40)]
    with pytest.raises(openai.BadRequestError, match="fewer prompts"):
        server.complete(prompt=[[1] * 200] * 20, echo=True, logprobs=20, **GREEDY)


def test_reasoning_and_calls_are_kept_apart_whole_and_streamed(server):
    one, two = (f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}}}}}\n</tool_call>' for a in (1, 2))
    asked = {"messages": [{"role": "user", "content": "?"}], "tools": [ADD]} | GREEDY
    start = len(server.tokens(asked["messages"], tools=[ADD]))
    with server.saying(f"<think>Hm</think>So{one}{two}<|end|>", start):
        whole = server.chat(**asked)
        with server.client.chat.completions.stream(stream_options={"include_usage": True}, **asked) as stream:
            streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
            "Hm",
            "So",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments)["a"] for call in message.tool_calls] == [1, 2]
        assert len({call.id for call in message.tool_calls}) == 2
        assert len("Hm") <= reply.usage.completion_tokens_details.reasoning_tokens <= len("<think>Hm</think>")


def test_an_answer_that_is_cut_after_a_call_says_so_and_keeps_its_spaces(server):
    said = ' So<tool_call>{"name":"add","arguments":{}}</tool_call><tool_call>{"name"'
    asked = {"messages": HELLO, "tools": [ADD], "max_tokens": len(server.tokenizer.encode(said))} | GREEDY
    with server.saying(said, len(server.tokens(HELLO, tools=[ADD]))):
        (whole,) = server.chat(**asked).choices
        streamed = [chunk.choices[0] for chunk in server.chat(**asked, stream=True)]
    assert (whole.finish_reason, streamed[-1].finish_reason, len(whole.message.tool_calls)) == ("length", "length", 1)
    assert whole.message.content == "".join(one.delta.content or "" for one in streamed) == ' So<tool_call>{"name"'


def test_a_completion_is_not_parsed(server):
    with server.saying("<think>Hm</think>So<|end|>", 2):
        assert server.complete(prompt="Hi", max_tokens=30, **GREEDY).choices[0].text == "<think>Hm</think>So"


@pytest.mark.parametrize(("effort", "thinks"), [("none", False), ("high", True)])
def test_the_template_gets_the_effort_and_its_own_variables(server, effort, thinks):
    extra = {"chat_template_kwargs": {"mood": "glad"}}
    usage = server.chat(messages=HELLO, max_tokens=1, reasoning_effort=effort, extra_body=extra, **GREEDY).usage
    assert usage.prompt_tokens == len(server.tokens(HELLO, mood="glad", enable_thinking=thinks))


def test_a_schema_and_a_named_tool_bind_a_model_that_knows_neither(server):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    (never,) = server.tokenizer.encode("h")  # or random weights may open a reasoning that has no end
    asked = {"messages": HELLO, "logit_bias": {str(never): -100}} | GREEDY
    described = {"type": "json_schema", "json_schema": {"name": "seven", "schema": schema}}
    assert json.loads(server.chat(response_format=described, **asked).choices[0].message.content) == {"a": 7}

    for choice in (ADD, "required"):
        reply = server.chat(tools=[ADD], tool_choice=choice, parallel_tool_calls=False, **asked)
        calls = reply.choices[0].message.tool_calls or ()
        assert [(call.function.name, call.function.arguments) for call in calls] == [("add", "{}")], reply

    described["json_schema"]["schema"] = {"type": "no such type"}
    with pytest.raises(openai.BadRequestError, match="schema"):
        server.chat(response_format=described, **asked)
