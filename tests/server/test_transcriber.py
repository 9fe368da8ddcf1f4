import pytest

from potluck.server.transcriber import find_offsets


@pytest.mark.parametrize(
    ("spelled", "text", "offsets"),
    [
        (["<s>", " Hi", " there"], "Hi there", [0, 0, 2]),
        (["<s>", " Hi"], "<s> Hi", [0, 3]),
        ([" a", " a", "a"], " a aa", [0, 2, 4]),
        (["a", " \ufffd", "\ufffd", "\ufffd", "\ufffd", "b", "b"], "a 語ébb", [0, 1, 2, 2, 2, 4, 5]),
    ],
)
def test_tokens_are_found_in_their_text(spelled, text, offsets):
    assert list(find_offsets(spelled, text)) == offsets
