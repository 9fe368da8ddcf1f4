import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import RootModel

from potluck.server import bodies
from potluck.server.api_error import ApiError
from potluck.server.dialects.openai.requests import ChatBody, CompletionBody

TEXTS = st.text('a,[{"\\')
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


def parsed(body, kind):
    return bodies.parse_body(bytearray(json.dumps(body).encode()), kind)


def own_commas_and_brackets(value):
    if not isinstance(value, list | dict):
        return 0
    inner = value.values() if isinstance(value, dict) else value
    return max(1, len(inner)) + sum(map(own_commas_and_brackets, inner))


@given(VALUES.filter(own_commas_and_brackets))
def test_what_is_in_a_string_is_not_a_value(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_MOST_VALUES", own_commas_and_brackets(value))
        assert parsed(value, RootModel[Any]).root == value
        patch.setattr(bodies, "_MOST_VALUES", own_commas_and_brackets(value) - 1)
        with pytest.raises(ApiError):
            parsed(value, RootModel[Any])


def test_a_long_session_of_an_agent_is_admitted():
    fields = {f"field{number}": {"type": "string", "description": "One, or two."} for number in range(20)}
    function = {"name": "read", "description": "Reads.", "parameters": {"type": "object", "properties": fields}}
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a", "lines": [1, 9]}'}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": 'rows = [{"a": 1, "b": [2, 3]}]\n' * 60},
    ]
    body = parsed({"messages": turn * 500, "tools": [{"type": "function", "function": function}] * 128}, ChatBody)
    assert (len(body.messages), len(body.tools)) == (1000, 128)


def test_token_ids_count_as_values_only_where_they_are_not_expected():
    assert len(parsed({"prompt": [[49_000] * 2048] * 64}, CompletionBody).prompt) == 64
    for body, kind in (({"messages": [1] * 40_000}, ChatBody), ({"prompt": [[1]] * 20_000}, CompletionBody)):
        with pytest.raises(ApiError) as refusal:
            parsed(body, kind)
        assert refusal.value.status == 413


def test_a_string_that_never_ends_is_scanned_once():
    with pytest.raises(ApiError) as refusal:
        bodies.parse_body(bytearray(b'"' + b'\\",' * 200_000), ChatBody)
    assert "Invalid JSON" in refusal.value.message
