import json

import openai
import pytest

from questions import AS_JSON, CAPITAL, HIGH_WATER, PARIS, TIDE, TIDE_TOOL, Capital

BRIEF = {"model": "any", "temperature": 0, "max_output_tokens": 60, "reasoning": {"effort": "none"}}
TOOLS = [{"type": "function", **TIDE_TOOL}]


@pytest.fixture(scope="module")
def responses(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        yield client.responses


def test_a_chat_is_the_same_whole_and_streamed(responses):
    whole = responses.create(input=CAPITAL, **BRIEF)
    with responses.stream(input=CAPITAL, **BRIEF) as stream:
        streamed = stream.get_final_response()
    assert "Paris" in streamed.output_text == whole.output_text
    assert streamed.usage.input_tokens_details.cached_tokens > 0


def test_a_tools_round_trip(responses):
    with responses.stream(input=TIDE, tools=TOOLS, **BRIEF) as stream:
        asked = stream.get_final_response().output
    call = asked[-1]
    assert call.type == "function_call", asked
    assert (call.name, json.loads(call.arguments)) == ("tide", {"town": "Cork"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": HIGH_WATER}
    assert "11:47" in responses.create(input=[*TIDE, *asked, result], tools=TOOLS, **BRIEF).output_text


def test_a_schema(responses):
    assert responses.parse(input=AS_JSON, text_format=Capital, **BRIEF).output_parsed == PARIS
