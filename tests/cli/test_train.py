"""Training from the command line, in real processes."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import transformers

import potluck
from families import load_stock
from learning import stock_loss
from potluck.data.examples import Example
from processes import Command, forked, until

COMMAND = str(Path(sys.executable).with_name("potluck"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIRATE = Path(__file__).parents[2] / "examples" / "pirate.jsonl"


def command(*arguments):
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


def test_after_kill_9_the_same_command_ends_with_the_same_adapter(tiny, tmp_path):
    options = {"steps": 12, "batch_size": 2, "save_every": 2, "lora_dropout": 0.1, "device": "cpu"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    out, metrics = tmp_path / "my run", tmp_path / "my run" / "metrics.jsonl"
    arguments = ["train", tiny("llama"), "--data", PIRATE, "--out", out, *flags, "--json"]
    process = Command(*arguments)
    until(lambda: not process.running or (metrics.exists() and metrics.read_text().count("\n") >= 3))
    process.kill()
    code, result, err = forked(*arguments)
    assert code == 0, err
    assert re.search(r"Going on from step [2-9]\.", err), err
    assert shlex.split(err.splitlines()[-1]) == ["potluck", "chat", str(tiny("llama")), "--adapter", str(out)]
    assert json.loads(result)["losses"] == potluck.train(tiny("llama"), PIRATE, tmp_path / "b", **options).losses
    assert len({(one / "adapter_model.safetensors").read_bytes() for one in (out, tmp_path / "b")}) == 1


def test_the_smallest_budget_trains_a_real_model_as_peft_would(tmp_path):
    rows = [json.loads(line) for line in PIRATE.read_text().splitlines()[:2]]
    (data := tmp_path / "two.json").write_text(json.dumps(rows))
    arguments = ["train", MODEL, "--data", data, "--out", tmp_path / "out", "--steps", 1, "--device", "cpu", "--json"]
    code, _, err = command(*arguments, "--ram", "100MiB")
    least_mib = int(re.match(r"error: this model needs at least (\d+) MiB", err)[1])
    code, out, err = command(*arguments, "--ram", f"{least_mib}MiB")
    assert code == 0, err
    assert json.loads(out)["peak_ram_bytes"] <= least_mib << 20

    tokenizer, examples, model = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), [], load_stock(MODEL)
    for row in rows:
        asked = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        answer = tokenizer(row["completion"] + "<|im_end|>")["input_ids"]
        examples.append(
            Example.of(asked["input_ids"] + answer, [False] * len(asked["input_ids"]) + [True] * len(answer))
        )
    before = stock_loss(model, examples).item()
    assert json.loads(out)["losses"] == [pytest.approx(before, abs=1e-4)]
    after = stock_loss(peft.PeftModel.from_pretrained(model, tmp_path / "out"), examples).item()
    code, out, _ = forked("eval", MODEL, "--adapter", tmp_path / "out", "--data", data, "--device", "cpu", "--json")
    assert before - 0.01 > after == pytest.approx(json.loads(out)["loss"], abs=1e-4)
