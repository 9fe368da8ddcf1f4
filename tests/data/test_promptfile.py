import gzip
import json
import os
import threading

import pytest

from data.saving import jsonl, prompts_in, table, workbook, write
from potluck.data import promptfile
from potluck.errors import UsageError

CHAT = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "lines",
    [
        "café\n \n{braces}\n",
        '{"Prompt": "café"}\n\n{"prompt": "{braces}", "messages": null}',
        '[\n"café",\n"{braces}"]',
        '{"prompts": ["café", "{braces}"]}',
        '{"user": "Ann", "text": "café"}\n{"question": "{braces}", "text": "all"}',
    ],
    ids=["plain", "lines", "array", "wrapped", "other names"],
)
def test_prompt_files_however_they_were_saved(tmp_path, encoding, lines):
    (tmp_path / "prompts").write_text(lines, encoding, newline="\r\n")
    assert prompts_in(tmp_path / "prompts") == (["café", "{braces}"], [])


@pytest.mark.parametrize("first", ["Well, question", '"Quoted", he said', "[1] is a note", "a\tb", '["a"] is what?'])
def test_plain_text_stays_one_prompt_a_line(tmp_path, first):
    assert prompts_in(write(tmp_path / "p.txt", f"{first}\nb,c\n")) == ([first, "b,c"], [])


def test_a_first_line_that_may_be_a_header_is_pointed_out(tmp_path):
    prompts, (warning,) = prompts_in(write(tmp_path / "p.txt", "Prompt\nHi\n"))
    assert (prompts, "ends in .csv" in warning) == (["Prompt", "Hi"], True)


@pytest.mark.parametrize(
    "messages",
    [
        [{"from": who, "value": one["content"]} for who, one in zip(["human", "gpt", "human"], CHAT, strict=True)],
        [{"Role": f" {one['role'].title()}.", "Content": one["content"], "name": None} for one in CHAT],
        [one | {"content": [{"type": "text", "text": one["content"]}]} for one in CHAT],
    ],
    ids=["sharegpt", "typed", "parts"],
)
def test_messages_however_they_were_spelled(tmp_path, messages):
    cells = [["Conversations"], [json.dumps(messages)]]
    forms = {"a.jsonl": jsonl([{"messages": messages}]), "a.csv": table(cells), "a.xlsx": workbook(cells)}
    forms["a.json"] = json.dumps([messages])
    for name, data in forms.items():
        assert prompts_in(write(tmp_path / name, data)) == ([CHAT], [])


def test_a_prompt_is_put_together_as_in_training(tmp_path):
    prompts, _ = prompts_in(write(tmp_path / "a.csv", "instruction,input,system,output\nAdd,1 2,,3\nHi,,Be brief,\n"))
    assert prompts == ["Add\n\n1 2", [{"role": "system", "content": "Be brief"}, CHAT[0]]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{'prompt': 'a'}\n{\"prompt\": \"b\"}", "not valid JSON"),
        ("a\ud800a\nb".encode("utf-16", "surrogatepass"), "damaged"),
        (b'id,prompt\n1,"a"a\n2,b', "Quote the cell"),
        (jsonl([{"prompt": "a", "messages": CHAT}, {"prompt": "b"}]), "both 'prompt' and 'messages'"),
        (jsonl([{"role": "user", "content": "a"}, {"prompt": "b"}]), "its columns are 'role', 'content'"),
        (jsonl([{"prompt": [{"type": "image_url"}]}, {"prompt": "b"}]), "its prompt is not text"),
    ],
    ids=range(6),
)
def test_a_bad_first_row_leaves_the_next_as_it_was_meant(tmp_path, data, message):
    (first, second), _ = prompts_in(write(tmp_path / "prompts", data))
    assert (message in first, second) == (True, "b")


def test_each_bad_line_is_its_own_error(tmp_path, monkeypatch):
    monkeypatch.setattr(promptfile, "MAX_PROMPT_CHARACTERS", 20)
    data = b'[1]\n{"prompt": "\xc3\xa9\xe9"}\n' + b"x" * 70 + b'\n{"prompt": 12}'
    starts = ["line 1: its messages", "line 2: it is not UTF-8", "line 3: it is longer than the limit of 20", "12"]
    found, _ = prompts_in(write(tmp_path / "p.jsonl", data))
    assert [got[: len(start)] for start, got in zip(starts, found, strict=True)] == starts


def test_prompts_before_the_damage_are_kept(tmp_path):
    (first, last), _ = prompts_in(write(tmp_path / "p.json", '[{"prompt": "a"}, {"prompt": '))
    assert (first, last[:9], "not valid JSON" in last) == ("a", "the rest:", True)


@pytest.mark.parametrize(
    ("text", "message"), [("Why?\nHow?\n", r"columns are 'Why\?'.*\.txt"), ("prompt\n", "no prompts")]
)
def test_a_table_with_no_prompts_is_refused_at_once(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        prompts_in(write(tmp_path / "p.csv", text))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize(
    "data",
    [
        "é\nb\n".encode(),
        "é\nb\n".encode("cp1252"),
        "é\nb\n".encode("utf-16"),
        gzip.compress("é\nb\n".encode()),
        '{"prompt": "é"}\n{"prompt": "b"}\n'.encode(),
        "id;prompt\n1;é\n2;b\n".encode(),
    ],
    ids=["plain", "windows-1252", "utf-16", "gzip", "lines", "table"],
)
def test_prompts_come_from_a_pipe_that_is_still_open(tmp_path, data):
    os.mkfifo(path := tmp_path / "pipe")
    writer = os.open(path, os.O_RDWR)
    os.write(writer, data)
    (timer := threading.Timer(2, os.close, [writer])).start()
    with promptfile.open_prompts(path, lambda _: None, {}) as prompts:
        assert ([next(prompts)[1], next(prompts)[1]], timer.is_alive()) == (["é", "b"], True)
    timer.cancel()
    os.close(writer)


def test_columns_are_named_as_for_training(tmp_path):
    path = write(tmp_path / "p.csv", "Fragen,,\nFrage,Antwort,prompt\nWarum?,Darum.,other\n")
    assert prompts_in(path, prompt="frage", completion="Antwort") == (["Warum?"], [])
    with pytest.raises(UsageError, match=r"'Frage', 'Antwort', 'prompt'.*--columns prompt=NAME"):
        prompts_in(path, prompt="Q")
    with pytest.raises(UsageError, match="--columns cannot set 'role' for prompts"):
        prompts_in(path, role="Frage")
