"""Commands on one machine, in real processes: their JSON, and their exit codes."""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import potluck
from processes import forked
from released.driving import ANY_PORT, CPU, flags, json_of, page_state, page_url, request, started, succeed
from released.shapes import ANSWER, NUMBER, TRAINING_PAGE, Each, assert_shape
from released.stored import expected, read_json

ANSWERS = expected("answers")
PROMPT = ANSWERS["seed"]["prompt"]
CHOICE = {
    "name": str,
    "options": dict,
    "fits": bool,
    "min_ram_bytes": int,
    "tokens_per_s": NUMBER,
    "limited_by": str,
    "places": dict,
    "download_bytes": int,
    "disk_bytes": int,
    "written_bytes": int,
    "machines": int,
    "prompt_tokens_per_s": NUMBER | None,
    "seconds": NUMBER | None,
}
PLAN = CHOICE | {
    "model": str,
    "is_real": bool,
    "parameters": int,
    "weights_bytes": int,
    "hardware": str,
    "context": int,
    "advised": CHOICE,
    "choices": Each(CHOICE),
    "notes": list,
    "tokens": int | None,
    "command": str | None,
}


def rows_of(out):
    return sorted(map(json.loads, out.splitlines()), key=lambda row: row["index"])


@pytest.mark.parametrize("name", ["default", "temperature", "top_p", "top_k", "system", "raw", "stop", "ignore_eos"])
def test_run_gives_the_same_answer(shared, name):
    answer = json_of("run", shared / "model", PROMPT, *flags(ANSWERS[name]["options"]), *CPU)
    assert_shape(answer, ANSWER | ANSWERS[name]["result"] | {"index": 0})


def test_run_reads_standard_input_and_prints_only_the_answer(shared):
    options, text = ANSWERS["greedy"]["options"], ANSWERS["greedy"]["result"]["text"]
    assert succeed("run", shared / "model", *flags(options), *CPU, stdin=PROMPT.encode()) == f"{text}\n"


def test_a_batch_has_a_row_for_each_prompt_and_exits_2_after_a_bad_one(shared, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(f"{PROMPT}\n{'too long ' * 100}\nHello\n")
    code, out, _ = forked(
        "run", shared / "model", "--prompts", prompts, "--json", *flags(ANSWERS["seed"]["options"]), *CPU
    )
    first = ANSWER | ANSWERS["seed"]["result"] | {"index": 0}
    assert_shape(rows_of(out), [first, {"index": 1, "error": str}, ANSWER | {"index": 2}])
    assert code == 2


def test_chat(shared):
    typed = f"{PROMPT}\nAnother.\n/clear\n{PROMPT}\n/exit\nNever read.\n"
    out = succeed("chat", shared / "model", "--json", *flags(ANSWERS["seed"]["options"]), *CPU, stdin=typed.encode())
    fresh = ANSWER | ANSWERS["seed"]["result"]
    assert_shape(rows_of(out), [fresh | {"index": 0}, ANSWER | {"index": 1}, fresh | {"index": 2}])


def test_eval(shared):
    result = json_of(
        "eval", shared / "model", "--data", shared / "text.txt", "--seq-len", 50, "--max-tokens", 100, *CPU
    )
    assert_shape(result, {"loss": float, "perplexity": float, "tokens": int, "peak_ram_bytes": int})
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_plan_of_running(shared):
    own = {"is_real": True, "fits": True, "context": 256, "places": {"ram": int}, "command": str}
    assert_shape(json_of("plan", shared / "model", *CPU), PLAN | own | {"prompt_tokens_per_s": NUMBER})


def test_plan_of_training_a_size_that_is_paged():
    own = {"is_real": False, "context": 512, "tokens": 1_000_000, "seconds": NUMBER, "places": {"disk": int}}
    assert_shape(json_of("plan", "3B", "--method", "lora", "--ram", "2GiB", *CPU), PLAN | own)


def test_a_dry_run(shared, tmp_path):
    result = json_of("train", shared / "model", "--data", shared / "chats.jsonl", "--out", tmp_path, "--dry-run", *CPU)
    counts = {"examples": 20, "tokens": 735, "trained_tokens": 195, "skipped": 0, "truncated": 0, "held_out": 1}
    course = {"steps": len(expected("adapter")["losses"]), "batch_size": 8, "parameters": 6656}
    example = "<|start|>user\n0 + 0?<|end|>\n<|start|>assistant\n⟦It is 0.<|end|>⟧"
    assert_shape(result, counts | course | {"disk_bytes": int, "written_bytes_per_day": int, "example": str})
    assert result["example"].startswith(example)
    assert os.listdir(tmp_path) == []


def test_training_has_a_page_and_ctrl_c_exits_130(shared, tmp_path):
    arguments = ["train", shared / "model", "--data", shared / "chats.jsonl", "--out", tmp_path, "--steps", 10**6]
    with started(*arguments, "--web-listen", ANY_PORT, *CPU) as training:
        assert_shape(page_state(training, lambda state: state.get("done")), TRAINING_PAGE | {"steps": 10**6})
        assert request(page_url(training), "GET", "/").content_type == "text/html"
        training.signal(signal.SIGINT)
        assert training.wait()[0] == 130
    assert not read_json(tmp_path / "potluck.json").get("finished")


def test_a_failure_exits_1(shared):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, out, err = forked("serve", shared / "model", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", *CPU)
    assert (code, out) == (1, ""), err
    assert err


@pytest.mark.parametrize(
    "line",
    ["no-such-command", "run", "run {0}/model Hi --no-such-flag", "run {0}/missing Hi", "run {0}/model Hi --ram 10MiB"],
)
def test_a_mistake_exits_2(shared, line):
    code, out, err = forked(*(word.format(shared) for word in line.split()))
    assert (code, out) == (2, ""), err
    assert err


def test_python_runs_the_package_as_the_command():
    environment = os.environ | {"PYTHONPATH": str(Path(potluck.__file__).parents[1])}
    out = subprocess.check_output([sys.executable, "-m", "potluck", "--version"], env=environment, text=True)
    assert re.fullmatch(r"potluck \d+\.\d+\S*\n", out)
