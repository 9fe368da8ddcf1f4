import json

import openai
import pytest
import transformers

from questions import AS_JSON, CAPITAL, HIGH_WATER, PARIS, TIDE, TIDE_TOOL, Capital

BRIEF = {"model": "any", "temperature": 0, "max_tokens": 60, "reasoning_effort": "none"}
TOOLS = [{"type": "function", "function": TIDE_TOOL}]


@pytest.fixture(scope="module")
def chat(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        yield client.chat.completions


def test_a_chat_is_the_same_whole_and_streamed(chat):
    whole = chat.create(messages=CAPITAL, **BRIEF)
    with chat.stream(messages=CAPITAL, stream_options={"include_usage": True}, **BRIEF) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tools_round_trip(chat, choice):
    with chat.stream(messages=TIDE, tools=TOOLS, tool_choice=choice, **BRIEF) as stream:
        (asked,) = stream.get_final_completion().choices
    assert asked.finish_reason == "tool_calls", asked.message
    (call,) = asked.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"town": "Cork"})
    result = {"role": "tool", "tool_call_id": call.id, "content": HIGH_WATER}
    (answered,) = chat.create(messages=[*TIDE, asked.message, result], tools=TOOLS, **BRIEF).choices
    assert "11:47" in (answered.message.content or ""), answered.message


def test_a_schema(chat):
    (choice,) = chat.parse(messages=AS_JSON, response_format=Capital, **BRIEF).choices
    assert choice.message.parsed == PARIS


def test_reasoning_is_kept_apart(chat, model):
    if "<think>" not in transformers.AutoTokenizer.from_pretrained(model).chat_template:
        pytest.skip("the model does not reason")
    asked = BRIEF | {"reasoning_effort": "low", "max_tokens": 200}
    reply = chat.create(messages=[{"role": "system", "content": "Think briefly."}, *CAPITAL], **asked)
    message = reply.choices[0].message
    assert "Paris" in message.content, message
    assert message.reasoning_content.strip()
    assert "think>" not in message.content + message.reasoning_content
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
