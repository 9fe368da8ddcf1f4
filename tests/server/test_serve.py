"""A real server, driven by OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from families import stock_greedy, stock_logits
from processes import forked, until

pytestmark = [pytest.mark.xdist_group("serve"), pytest.mark.filterwarnings("ignore:deprecated")]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def test_a_chat_is_that_of_stock_transformers_and_of_run(server, stock, tiny):
    assert [one.id for one in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    prompt, parts = server.tokens(HELLO), [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    expected = stock_greedy(stock("llama"), prompt, 12)
    options = GREEDY | {"logprobs": True, "top_logprobs": 3, "frequency_penalty": 0, "user": "me"}
    whole = server.chat(messages=HELLO, **options)
    *chunks, last = server.chat(messages=parts, stream=True, stream_options={"include_usage": True}, **options)
    run = json.loads(forked("run", tiny("llama"), "Hello", "--temperature", 0, "--max-tokens", 12, "--json")[1])
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert whole.choices[0].message.content == streamed == run["text"] == server.text(expected)
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 12)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")

    truth = stock_logits(stock("llama"), prompt + expected)[len(prompt) - 1 : -1].log_softmax(1).topk(3).values
    for scores in (whole.choices[0].logprobs.content, [s for c in chunks[1:] for s in c.choices[0].logprobs.content]):
        found = [[one.logprob, *(other.logprob for other in one.top_logprobs[1:])] for one in scores]
        torch.testing.assert_close(torch.tensor(found), truth, atol=1e-4, rtol=0)


def test_completions_with_several_prompts_stops_and_seeds(server, stock):
    texts = [server.text(stock_greedy(stock("llama"), server.tokenizer.encode(one), 12)) for one in ("Hi", "So")]
    whole = server.complete(prompt=["Hi", "So"], logprobs=1, **GREEDY)
    assert ([one.text for one in whole.choices], len(whole.choices[0].logprobs.tokens)) == (texts, 12)
    scores = whole.choices[0].logprobs
    assert scores.text_offset == [len("".join(scores.tokens[:count])) for count in range(12)]
    twice = server.complete(prompt=["Hi", "Some"], n=2, **GREEDY)
    assert twice.usage.prompt_tokens == sum(len(server.tokenizer.encode(one)) for one in ("Hi", "Some"))
    stop = next(letter for letter in texts[0][2:] if letter.isascii())
    chunks = [chunk.choices[0] for chunk in server.complete(prompt="Hi", stop=stop, stream=True, **GREEDY)]
    assert ("".join(one.text for one in chunks), chunks[-1].finish_reason) == (texts[0].partition(stop)[0], "stop")
    drawn = [server.complete(model="", prompt="Hi", temperature=2, seed=-5, n=2).choices for _ in range(2)]
    assert (drawn[0] == drawn[1], drawn[0][0].text == drawn[0][1].text) == (True, False)


def test_a_tool_is_called_and_its_result_goes_back(server):
    said = server.tokenizer.encode('Well.<tool_call>{"name": "add", "arguments": {"a": 41}}</tool_call><|end|>')
    script = dict(enumerate(said, len(server.tokens(HELLO, tools=TOOLS))))
    with server.having("script", json.dumps(script)):
        choice = server.chat(model="", messages=HELLO, tools=TOOLS).choices[0]
        with server.client.chat.completions.stream(model="", messages=HELLO, tools=TOOLS) as stream:
            streamed = stream.get_final_completion().choices[0]
    for one in (choice, streamed):
        (call,) = one.message.tool_calls
        assert (one.finish_reason, one.message.content, call.function.arguments) == ("tool_calls", "Well.", '{"a": 41}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
    usage = server.chat(messages=[*HELLO, choice.message, result], **GREEDY).usage
    assert usage.prompt_tokens == len("41") + len(
        server.tokens([*HELLO, {"role": "assistant", "content": "Well."}, result])
    )


def test_clients_share_passes_and_each_conversation_keeps_its_prefix(server, stock):
    chats = [[{"role": "user", "content": letter * 40}] for letter in "abcd"]
    with ThreadPoolExecutor(4) as threads:
        with server.having("hold"):
            answers = threads.map(lambda chat: server.chat(messages=chat, **GREEDY).choices[0].message.content, chats)
            until(lambda: sum(server.load()) == 4)
            server.passes()
        assert list(answers) == [server.text(stock_greedy(stock("llama"), server.tokens(one), 12)) for one in chats]
    assert len(server.passes()) <= 13
    for chat in chats:
        longer = [*chat, {"role": "assistant", "content": "Yes"}, *HELLO]
        server.chat(messages=longer, **GREEDY)
        assert server.passes()[0][1] <= len(server.tokens(longer)) - len(server.tokens(chat))


def test_conversations_share_a_system_prompt_and_keep_their_own_turns(server, stock):
    chats = [[{"role": "system", "content": "s" * 100}, {"role": "user", "content": letter * 40}] for letter in "xy"]
    for chat, most in zip([*chats, *chats], (999, 60, 12, 12), strict=True):  # the last token, and its draft
        server.passes()
        answer = server.chat(messages=chat, **GREEDY | {"temperature": None, "top_p": 0, "stop": ""}).choices[0].message
        assert answer.content == server.text(stock_greedy(stock("llama"), server.tokens(chat), 12))
        assert server.passes()[0][1] <= most


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_so_and_those_who_hang_up_cost_nothing(server, stream):
    body = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True, "stream": stream}
    with server.having("hold"):
        connections = [server.send("/v1/completions", body)]
        until(lambda: server.load() == (1, 0))
        connections += [server.send("/v1/completions", body | {"n": 16}) for _ in range(4)]
        until(lambda: server.load() == (1, 64))
        with pytest.raises(openai.RateLimitError):
            server.complete(model="", prompt="Hi")
        for connection in connections:
            connection.close()
        until(lambda: server.load() == (1, 0), 30)
        (server.folder / "passes").write_text("")
    until(lambda: server.load() == (0, 0))
    assert len(server.passes()) == 1


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        ("{", {}, 400, "Invalid JSON"),
        ("[]", {}, 400, "object"),
        ("[" * 9999, {}, 400, "Invalid JSON"),
        (b"\xff\xfe", {}, 400, "Invalid JSON"),
        (" " * (2**21 + 1), {}, 413, "larger than 2 MiB"),
        ({"messages": [0] * 99_999}, {}, 413, "commas"),
        ({"stop": ["a"] * 17}, {}, 400, "stop: List should have at most 16"),
        ({"messages": []}, {}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 999}]}, {}, 400, "the context of"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, {}, 400, "Invalid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, {}, 400, "'text'"),
        ({"presence_penalty": 3}, {}, 400, "presence-penalty must be"),
        ({"response_format": {"type": "json_schema"}}, {}, 400, "response_format"),
        ({"temperature": -1}, {}, 400, "temperature must be"),
        ({"tool_choice": "any"}, {}, 400, "tool_choice"),
        ({"chat_template_kwargs": {"tone": "calm"}}, {}, 400, "'tone'"),
        ({}, {"Authorization": "Bearer é"}, 401, "API key"),
        ({}, {"Host": "rebound.example:80"}, 403, "--allow-host"),
        ({}, {"Origin": "http://elsewhere.example"}, 403, "other sites"),
        ({}, {"Origin": "null"}, 403, "other sites"),
    ],
    ids=range(20),
)
def test_a_bad_request_gets_its_reason(server, body, headers, status, words):
    found = server.ask(
        "/v1/chat/completions", {"messages": HELLO} | body if isinstance(body, dict) else body, **headers
    )
    assert (found[0], words in found[1]["error"]["message"]) == (status, True), found


def test_a_failed_pass_ends_its_own_answers_only(server):
    with server.having("script", "not JSON"):
        with pytest.raises(openai.InternalServerError, match="JSONDecodeError"):
            server.complete(model="", prompt="Hi")
        with pytest.raises(openai.APIError, match="JSONDecodeError"):
            list(server.complete(model="", prompt="Hi", stream=True))
    assert (server.complete(prompt="Hi", **GREEDY).usage.completion_tokens, server.ask("/v2")[0]) == (12, 404)
    assert "POST /v1/chat/completions" in str(server.ask("/v1"))


def test_an_address_that_others_reach_needs_a_key(tiny):
    code, _, err = forked("serve", tiny("llama"), "--listen", "0.0.0.0:0")
    assert (code, "needs --api-key" in err) == (2, True)
