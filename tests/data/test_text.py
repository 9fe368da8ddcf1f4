import os
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from potluck.data.decoding import decode
from potluck.data.detokenizer import Detokenizer
from potluck.data.text import decode_text, text_stream
from potluck.errors import UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_however_it_was_saved(encoding, newline):
    assert decode_text(f"café{newline}naïve{newline}".encode(encoding), "it") == "café\nnaïve"


@pytest.mark.parametrize(("data", "message"), [("a\ncafé".encode("cp1252"), "line 2"), (b"one\0two\n", "zero bytes")])
def test_text_that_would_have_to_be_guessed(data, message):
    with pytest.raises(UsageError, match=message):
        decode_text(data, "it")


@pytest.mark.parametrize("text", ["¿Qué?", "é", "ł", "😀", "中", "日本", "한", "ab", "\x1b[1ma"])
def test_a_short_prompt_in_utf8_is_never_misread(text):
    assert decode_text(text.encode(), "it") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_that_arrives_a_byte_at_a_time(encoding):
    chunks = (bytes([byte]) for byte in "é\nb\n".encode(encoding))
    assert "".join(decode(chunks, "it", lambda _: None)) == "é\nb\n"


def test_utf8_is_read_without_the_memory_that_chardet_keeps(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\n¿Qué?\n", "utf-8")
    script = """
import pathlib, sys
from potluck.data import promptfile, text
text.decode_text(chr(0x142).encode(), "it")
with promptfile.open_prompts(pathlib.Path(sys.argv[1]), print, {}) as prompts:
    print(len(list(prompts)), {"chardet", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.csv"], text=True) == "1 set()\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_one_short_line_comes_from_a_pipe_that_is_still_open(encoding):
    reader, writer = os.pipe()
    with open(reader, "rb") as incoming, open(writer, "wb", buffering=0) as outgoing:
        outgoing.write("y\n".encode(encoding))
        timer = threading.Timer(5, outgoing.close)
        timer.start()
        line = text_stream(incoming, "it").readline()
        timer.cancel()
        assert (line, outgoing.closed) == ("y\n", False)


@given(st.text("ab é🍲", max_size=30), st.lists(st.text("ab é🍲", min_size=1, max_size=3), max_size=2))
def test_a_stream_of_bytes_gives_the_text_up_to_the_first_stop(text, stops):
    stream = Detokenizer(lambda tokens: bytes(tokens).decode(errors="replace"), stops)
    pieces = [piece for byte in text.encode() for piece in stream.push(byte)] + stream.finish()
    shortest = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None)
    expected = text if shortest is None else text[: min(shortest.index(stop) for stop in stops if stop in shortest)]
    assert ("".join(piece.text for piece in pieces), stream.stopped) == (expected, shortest is not None)


@pytest.mark.parametrize(("before", "expected"), [((), "one two one"), ((1,), " one two one")])
def test_spaces_survive_a_decoder_that_strips_the_first(before, expected):
    words = ["▁one", "▁two", None]  # the last is a special token
    stream = Detokenizer(lambda tokens: decoders.Metaspace().decode([words[t] for t in tokens if words[t]]), (), before)
    assert "".join(piece.text for token in [0, 1, 2, 0] for piece in stream.push(token)) == expected
