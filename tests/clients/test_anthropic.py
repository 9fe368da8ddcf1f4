import anthropic
import pytest

from questions import AS_JSON, CAPITAL, HIGH_WATER, PARIS, TIDE, TIDE_TOOL, TOWN, Capital

BRIEF = {"model": "any", "max_tokens": 60, "extra_body": {"temperature": 0}}
TOOLS = [{"name": "tide", "description": TIDE_TOOL["description"], "input_schema": TOWN}]


@pytest.fixture(scope="module")
def messages(url):
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        yield client.messages


def test_a_chat_is_the_same_whole_and_streamed(messages):
    whole = messages.create(messages=CAPITAL, **BRIEF)
    with messages.stream(messages=CAPITAL, **BRIEF) as stream:
        assert "Paris" in stream.get_final_text() == whole.content[0].text
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens > 0
    counted = messages.count_tokens(model="any", messages=CAPITAL).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


def test_a_tools_round_trip(messages):
    with messages.stream(messages=TIDE, tools=TOOLS, **BRIEF) as stream:
        asked = stream.get_final_message()
    assert asked.stop_reason == "tool_use", asked
    use = asked.content[-1]
    assert (use.name, use.input) == ("tide", {"town": "Cork"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": HIGH_WATER}
    chat = [*TIDE, {"role": "assistant", "content": asked.content}, {"role": "user", "content": [result]}]
    assert "11:47" in messages.create(messages=chat, tools=TOOLS, **BRIEF).content[0].text


def test_a_schema(messages):
    assert messages.parse(messages=AS_JSON, output_format=Capital, **BRIEF).parsed_output == PARIS


def test_a_last_message_of_the_assistants_is_continued(messages):
    chat = [*CAPITAL, {"role": "assistant", "content": "The capital of France is"}]
    assert messages.create(messages=chat, **BRIEF).content[0].text.startswith(" Paris")
