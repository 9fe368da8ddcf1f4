import ollama
import pytest

from questions import AS_JSON, CAPITAL, HIGH_WATER, PARIS, TIDE, TIDE_TOOL, Capital

BRIEF = {"model": "any", "think": False, "options": {"temperature": 0, "num_predict": 60}}
TOOLS = [{"type": "function", "function": TIDE_TOOL}]


@pytest.fixture(scope="module")
def client(url):
    with ollama.Client(url, headers={"Authorization": "Bearer key"}) as made:
        yield made


def test_a_chat_is_the_same_whole_and_streamed(client):
    whole = client.chat(messages=CAPITAL, **BRIEF).message.content
    assert "Paris" in whole
    assert "".join(chunk.message.content for chunk in client.chat(messages=CAPITAL, stream=True, **BRIEF)) == whole
    assert client.generate(prompt=CAPITAL[0]["content"], **BRIEF).response == whole


def test_a_tools_round_trip(client):
    assert "tools" in client.show(client.list().models[0].model).capabilities
    chunks = list(client.chat(messages=TIDE, tools=TOOLS, stream=True, **BRIEF))
    calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()]
    assert [(call.function.name, call.function.arguments) for call in calls] == [("tide", {"town": "Cork"})], chunks
    result = {"role": "tool", "tool_name": "tide", "content": HIGH_WATER}
    chat = [*TIDE, {"role": "assistant", "tool_calls": calls}, result]
    assert "11:47" in client.chat(messages=chat, tools=TOOLS, **BRIEF).message.content


def test_a_schema(client):
    reply = client.chat(messages=AS_JSON, format=Capital.model_json_schema(), **BRIEF)
    assert Capital.model_validate_json(reply.message.content) == PARIS


def test_think_turns_reasoning_on(client):
    if "thinking" not in client.show("any").capabilities:
        pytest.skip("the model does not reason")
    options = {"temperature": 0, "num_predict": 8}
    assert client.chat("any", CAPITAL, think=True, options=options).message.thinking
