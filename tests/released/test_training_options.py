"""Each option of training, as a keyword and as a flag, is taken and recorded under its own name."""

import json

import pytest

import potluck
from released.driving import CPU, flags, json_of
from released.shapes import STEP, TRAINED, Each, assert_shape
from released.stored import read_json, read_lines

RUNS = {
    "lora": {
        "method": "lora",
        "rank": 3,
        "alpha": 5.0,
        "target_modules": ["k_proj", "o_proj"],
        "lora_dropout": 0.1,
        "quant": "int8",
        "steps": 3,
        "seq_len": 60,
        "batch_size": 4,
        "lr": 0.002,
        "lr_scheduler": "linear",
        "warmup_steps": 2,
        "weight_decay": 0.01,
        "clip": 0.5,
        "holdout": 0.25,
        "shuffle": False,
        "seed": 9,
        "dtype": "bfloat16",
    },
    "full": {"method": "full", "epochs": 0.5, "optimizer": "muon"},
    "scratch": {"from_scratch": True, "tokens": 500},
}
COLUMNS = {"columns": {"prompt": "Q", "completion": "A"}}
UNRECORDED = {"save_every": 2, "recompute": True}


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"Q": f"{n} + 1?", "A": str(n + 1)}) + "\n" for n in range(16)))
    return path


@pytest.mark.parametrize("name", RUNS)
def test_as_keywords(shared, data, tmp_path, name):
    options = RUNS[name] | COLUMNS
    potluck.train(shared / "model", data, tmp_path / "out", device="cpu", threads=1, **options, **UNRECORDED)
    assert_shape(read_json(tmp_path / "out" / "potluck.json"), {"finished": True, "settings": options})


@pytest.mark.parametrize("name", RUNS)
def test_as_flags(shared, data, tmp_path, name):
    options = RUNS[name] | COLUMNS
    out = tmp_path / "out"
    result = json_of("train", shared / "model", "--data", data, "--out", out, *flags(options | UNRECORDED), *CPU)
    assert_shape(result, TRAINED | {"out": str(out)})
    assert_shape(read_lines(out / "metrics.jsonl"), Each(STEP))
    assert_shape(read_json(out / "potluck.json"), {"finished": True, "settings": options})
