"""The routes of `serve`, and the keys of what they answer."""

import json
import re

import openai
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from processes import until
from released.driving import ANY_PORT, CPU, first_line, request, started
from released.shapes import NUMBER, Each, assert_shape
from released.stored import expected, read_json

pytestmark = pytest.mark.xdist_group("released-http")
KEY = {"Authorization": "Bearer secret"}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ANSWERS = expected("answers")
PROMPT = ANSWERS["seed"]["prompt"]
MESSAGES = [{"role": "user", "content": PROMPT}]
ASKED = {"model": "any", "messages": MESSAGES} | ANSWERS["seed"]["options"]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

MODEL = {"id": "model", "object": "model", "created": int, "owned_by": "potluck"}
HEAD = {"id": str, "model": "model", "created": int}
USAGE = {"prompt_tokens": int, "completion_tokens": int, "total_tokens": int}
TOKEN = {"token": str, "logprob": float, "bytes": list | None}
CHAT_SCORES = {"content": Each(TOKEN | {"top_logprobs": [TOKEN, TOKEN]})}
TEXT_SCORES = {"tokens": Each(str), "token_logprobs": Each(float), "top_logprobs": Each(dict), "text_offset": Each(int)}


@pytest.fixture(scope="module")
def url(shared):
    with started("serve", shared / "model", "--listen", ANY_PORT, *CPU, env={"POTLUCK_API_KEY": "secret"}) as server:
        yield first_line(server)


def get(url, path):
    reply = request(url, "GET", path, headers=KEY)
    assert reply.status == 200, reply
    return reply.json


def post(url, path, body):
    reply = request(url, "POST", path, body, KEY)
    assert reply.status == 200, reply
    return reply.json


def chunks_of(url, path, body):
    reply = request(url, "POST", path, body, KEY)
    assert (reply.status, reply.content_type) == (200, "text/event-stream")
    *events, last = (event for event in reply.text.split("\n\n") if event.startswith("data: "))
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_the_printed_url_is_for_openais_client(url):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/v1", url)
    with openai.OpenAI(base_url=url, api_key="secret", max_retries=0) as client:
        answer = client.chat.completions.create(model="any", messages=MESSAGES, max_tokens=12)
    assert answer.choices[0].message.content == ANSWERS["default"]["result"]["text"]


def test_health_needs_no_key(url):
    reply = request(url, "GET", "/health")
    assert reply.status == 200
    assert_shape(reply.json, {"status": "ok", "active": int, "waiting": int})


def test_models(url):
    assert_shape(get(url, "/v1/models"), {"object": "list", "data": [MODEL]})
    assert_shape(get(url, "/v1/models/model"), MODEL)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name not in ("system", "raw")])
def test_a_chat_gives_the_same_answer(url, name):
    result = ANSWERS[name]["result"]
    message = {"role": "assistant", "content": result["text"]}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": result["finish_reason"]}
    counts = result["prompt_tokens"], len(result["token_ids"])
    usage = {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)}
    reply = post(url, CHAT, {"messages": MESSAGES} | ANSWERS[name]["options"])
    assert_shape(reply, HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})


def test_a_chat_with_choices_and_scores(url):
    asked = {"messages": MESSAGES, "max_completion_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 2}
    choices = [{"index": index, "logprobs": CHAT_SCORES, "finish_reason": "length"} for index in range(2)]
    assert_shape(post(url, CHAT, asked), {"choices": choices, "usage": {"completion_tokens": 6}})


@pytest.mark.parametrize("role", ["system", "developer"])
def test_content_may_be_parts_and_labels_and_neutral_options_are_taken(url, role):
    options = dict(ANSWERS["system"]["options"])
    system = {"role": role, "content": [{"type": "text", "text": options.pop("system")}]}
    options |= {"user": "me", "metadata": {}, "store": False, "service_tier": "auto", "prompt_cache_key": "key"}
    options |= {"safety_identifier": "me", "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
    options |= {"response_format": {"type": "text"}, "modalities": ["text"], "repetition_penalty": 1, "min_p": 0}
    options |= {"functions": [], "stop": None, "tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False}
    reply = post(url, CHAT, {"messages": [system, *MESSAGES]} | options)
    assert reply["choices"][0]["message"]["content"] == ANSWERS["system"]["result"]["text"]


def test_a_streamed_chat(url):
    *chunks, usage = chunks_of(url, CHAT, ASKED | STREAMED | {"logprobs": True, "top_logprobs": 2})
    head = HEAD | {"object": "chat.completion.chunk"}
    assert_shape(usage, head | {"choices": [], "usage": USAGE})
    assert_shape(chunks, Each(head | {"choices": [{"index": 0, "delta": dict, "finish_reason": str | None}]}))
    first, *middle, last = choices = [chunk["choices"][0] for chunk in chunks]
    assert_shape(first, {"delta": {"role": "assistant"}, "finish_reason": None})
    assert_shape(middle, Each({"logprobs": CHAT_SCORES, "finish_reason": None}))
    assert last["finish_reason"] == "length"
    assert "".join(choice["delta"].get("content", "") for choice in choices) == ANSWERS["seed"]["result"]["text"]


def test_a_completion(url):
    asked = {"prompt": [PROMPT, "Other"], "logprobs": 2, "best_of": 1, "echo": False, "suffix": ""}
    choice = {"text": str, "logprobs": TEXT_SCORES, "finish_reason": "length"}
    choices = [choice | {"index": 0, "text": ANSWERS["raw"]["result"]["text"]}, choice | {"index": 1}]
    reply = post(url, COMPLETIONS, asked | ANSWERS["seed"]["options"])
    assert_shape(reply, HEAD | {"object": "text_completion", "choices": choices, "usage": USAGE})


def test_a_streamed_completion_has_16_tokens_by_default(url):
    asked = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}
    *chunks, usage = chunks_of(url, COMPLETIONS, asked | STREAMED)
    head = HEAD | {"object": "text_completion"}
    choice = {"index": 0, "text": str, "logprobs": None, "finish_reason": str | None}
    assert_shape(chunks, Each(head | {"choices": [choice]}))
    assert_shape(usage, head | {"choices": [], "usage": USAGE | {"completion_tokens": 16}})
    whole = post(url, COMPLETIONS, asked)["choices"][0]["text"]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole


INVALID = "invalid_request_error"
ERRORS = {  # the request's method, path, body and headers; the status, and the error's type, param and code
    "no key": (("GET", "/v1/models", None, {}), (401, "authentication_error", None, "invalid_api_key")),
    "no key for the page": (("GET", "/page/state", None, {}), (401, "authentication_error", None, "invalid_api_key")),
    "another name": (("GET", "/health", None, {"Host": "other.invalid"}), (403, "permission_error", None, None)),
    "another site": (
        ("GET", "/health", None, {"Origin": "http://other.invalid"}),
        (403, "permission_error", None, None),
    ),
    "another model": (("GET", "/v1/models/other", None, KEY), (404, INVALID, None, "model_not_found")),
    "no such route": (("GET", "/no/such/route", None, KEY), (404, INVALID, None, None)),
    "wrong method": (("GET", CHAT, None, KEY), (405, INVALID, None, None)),
    "not JSON": (("POST", CHAT, "{", KEY), (400, INVALID, None, None)),
    "no messages": (("POST", CHAT, {}, KEY), (400, INVALID, "messages", None)),
    "unknown option": (("POST", CHAT, ASKED | {"no_such_option": 1}, KEY), (400, INVALID, "no_such_option", None)),
    "too long": (("POST", COMPLETIONS, {"prompt": "x" * 300}, KEY), (400, INVALID, None, "context_length_exceeded")),
    "too many values": (("POST", COMPLETIONS, {"prompt": "," * 500_000}, KEY), (413, INVALID, None, None)),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(url, name):
    asked, (status, kind, param, code) = ERRORS[name]
    reply = request(url, *asked)
    assert reply.status == status
    assert_shape(reply.json, {"error": {"message": str, "type": kind, "param": param, "code": code}})


def test_the_page_and_the_files_that_it_names_need_no_key(url):
    page = request(url, "GET", "/")
    assert (page.status, page.content_type) == (200, "text/html")
    paths = re.findall(r'(?:src|href)="/?(page/[^"]+)"', page.text)
    assert {request(url, "GET", f"/{path}").status for path in paths} == {200}


def test_the_state_of_the_page(url):
    def after_an_answer():
        post(url, CHAT, ASKED)
        state = get(url, "/page/state")
        return state["pace"] and state

    homes = Each({"kind": "ram", "name": str, "bytes": int})
    pace = dict.fromkeys(["tokens_per_s", "tokens_per_pass", "read_rate", "disk_share", "pool_share"], NUMBER)
    shape = {"kind": "serve", "model": "model", "chats": True, "model_bytes": int, "drafts_from": str | None}
    shape |= {"layers": [homes, homes], "head": homes, "pace": pace | {"limited_by": str}}
    assert_shape(until(after_an_answer, pause_s=0.1), shape | {"active": int, "waiting": int, "ram_bytes": int})


def make_it_call_a_tool(model):
    """Give the model one token that spells a whole call, and weights that answer with that and then end."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([text := '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'])
    tokenizer.save(str(model / "tokenizer.json"))
    config = read_json(model / "config.json") | {"tie_word_embeddings": False}
    (model / "config.json").write_text(json.dumps(config))

    weights = {name: torch.zeros_like(tensor) for name, tensor in load_file(model / "model.safetensors").items()}
    embedding, call = weights["model.embed_tokens.weight"], tokenizer.token_to_id(text)
    weights["lm_head.weight"] = head = embedding.clone()
    weights["model.norm.weight"] += 1
    embedding[:, 0] = head[call, 0] = 1  # any token leads to the call
    embedding[call, 1] = head[config["eos_token_id"], 1] = 2  # and that to the end
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def test_tool_calls_on_a_server_with_its_key_and_name_as_flags(samples):
    make_it_call_a_tool(samples / "model")
    options = "--listen", ANY_PORT, "--api-key", "secret", "--allow-host", "own.invalid"
    asked = {"messages": MESSAGES, "tools": TOOLS, "max_tokens": 4}
    call = {"id": str, "type": "function", "function": {"name": "add", "arguments": str}}
    with started("serve", samples / "model", *options, *CPU) as server:
        url = first_line(server)
        assert request(url, "GET", "/v1/models", headers={"Host": "own.invalid"}).status == 401

        (choice,) = post(url, CHAT, asked)["choices"]
        message = choice["message"]
        assert_shape(choice, {"finish_reason": "tool_calls", "message": {"content": None, "tool_calls": [call]}})
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": 1}

        choices = [chunk["choices"][0] for chunk in chunks_of(url, CHAT, asked | {"stream": True})]
        calls = [one for choice in choices for one in choice["delta"].get("tool_calls", [])]
        assert_shape(calls[0], call | {"index": 0})
        assert choices[-1]["finish_reason"] == "tool_calls"

        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "name": "add", "content": "1"}
        post(url, CHAT, asked | {"messages": [*MESSAGES, message, result]})
