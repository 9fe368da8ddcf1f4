import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from potluck.data import promptfile
from potluck.data.text import decode_text, open_text
from potluck.data.textstream import TextStream
from potluck.errors import UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_however_it_was_saved(encoding, newline):
    assert decode_text(f"café{newline}naïve{newline}".encode(encoding), "it") == "café\nnaïve"


@pytest.mark.parametrize(
    ("data", "message"), [("a\ncafé".encode("cp1252"), "line 2"), ("ab".encode("utf-16-le"), "UTF-16")]
)
def test_text_that_would_have_to_be_guessed(data, message):
    with pytest.raises(UsageError, match=message):
        decode_text(data, "it")


def prompts_in(path):
    with open_text(path) as file:
        return [
            (number, str(one) if isinstance(one, UsageError) else one)
            for number, one in promptfile.read_prompts(file, path)
        ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "lines", ["café\n \n{braces}\n", '{"Prompt": "café"}\n\n{"prompt": "{braces}", "messages": null}']
)
def test_prompt_files_however_they_were_saved(tmp_path, encoding, lines):
    (tmp_path / "prompts").write_text(lines, encoding, newline="\r\n")
    assert prompts_in(tmp_path / "prompts") == [(1, "café"), (3, "{braces}")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{'prompt': 'a'}\n{\"prompt\": \"b\"}", "not valid JSON"),
        ("a\ud800a\nb".encode("utf-16", "surrogatepass"), "damaged"),
    ],
)
def test_a_bad_first_line_leaves_the_next_as_it_was_meant(tmp_path, data, message):
    (tmp_path / "prompts").write_bytes(data)
    (_, first), second = prompts_in(tmp_path / "prompts")
    assert (message in first, second) == (True, (2, "b"))


def test_each_bad_line_is_its_own_error(tmp_path, monkeypatch):
    monkeypatch.setattr(promptfile, "MAX_LINE_CHARACTERS", 20)
    (tmp_path / "p.jsonl").write_bytes(b'[1]\n{"prompt": "caf\xe9"}\n' + b"x" * 70 + b'\n{"prompt": 12}')
    found = prompts_in(tmp_path / "p.jsonl")
    assert [number for number, _ in found] == [1, 2, 3, 4]
    assert all(
        words in got for words, (_, got) in zip(["an object", "not UTF-8", "limit of 20", "12"], found, strict=True)
    )


@given(st.text("ab é🍲", max_size=30), st.lists(st.text("ab é🍲", min_size=1, max_size=3), max_size=2))
def test_a_stream_of_bytes_gives_the_text_up_to_the_first_stop(text, stops):
    stream = TextStream(lambda tokens: bytes(tokens).decode(errors="replace"), stops)
    pieces = [stream.push(byte) for byte in text.encode()] + [stream.finish()]
    shortest = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None)
    expected = text if shortest is None else text[: min(shortest.index(stop) for stop in stops if stop in shortest)]
    assert ("".join(pieces), stream.stopped) == (expected, shortest is not None)


@pytest.mark.parametrize(("before", "expected"), [((), "one two one"), ((1,), " one two one")])
def test_spaces_survive_a_decoder_that_strips_the_first(before, expected):
    words = ["▁one", "▁two", None]  # the last is a special token
    stream = TextStream(lambda tokens: decoders.Metaspace().decode([words[t] for t in tokens if words[t]]), (), before)
    assert "".join(stream.push(token) for token in [0, 1, 2, 0]) == expected


def test_roles_however_they_were_typed(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"messages": [{"role": " User.", "content": "Hi"}]}')
    assert prompts_in(tmp_path / "p.jsonl") == [(1, [{"role": "user", "content": "Hi"}])]
