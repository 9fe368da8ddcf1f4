import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.data.replies.parser import CallFinder

CALL = '{"name": "add", "arguments": {"a": "é"}}'


def find(text, size):
    finder = CallFinder({"add"})
    early = "".join(finder.push(text[start : start + size]) for start in range(0, len(text), size))
    rest, calls = finder.finish()
    return early, rest, [json.loads(call.arguments) for call in calls]


@pytest.mark.parametrize("size", [1, 4, 999])
@pytest.mark.parametrize(
    ("text", "said", "count"),
    [
        (f"Let me see.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me see.", 2),
        (f"<tool_call>[{CALL}]", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f" [{CALL}, {CALL}]", "", 2),
    ],
    ids=range(4),
)
def test_calls_are_found_however_the_text_is_cut(text, said, count, size):
    assert find(text, size) == (said, "", [{"a": "é"}] * count)


@given(st.lists(st.sampled_from(["<tool_call>", "<tool", "{", "[]", " ", "a", '{"name": "other"}'])), st.integers(1, 9))
def test_anything_else_stays_text(parts, size):
    early, rest, calls = find("".join(parts), size)
    assert (early + rest, calls) == ("".join(parts), [])


def test_a_call_to_a_tool_that_was_not_offered_stays_text():
    text = CALL.replace("add", "other")
    assert find(text, 4) == ("", text, [])
