"""lm-eval's `local-completions` on two small tasks, against stock transformers in float32."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils import parametrize

NEW_TOKENS, STOP = 4, "."
ROWS = [
    {"start": "The capital of France is", "ends": [" Paris", " a kind of cheese"], "right": 0},
    {"start": "At sea level, water boils at", "ends": [" 12 degrees Celsius", " 100 degrees Celsius"], "right": 1},
    {"start": "A café in Zürich takes payment in Swiss", "ends": [" francs", " 円"], "right": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "ends",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{ ends[right] }}",
        "generation_kwargs": {"until": [STOP], "max_gen_toks": NEW_TOKENS, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


class Float32(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


@pytest.fixture(scope="module")
def samples(url, model, tmp_path_factory):
    """What lm-eval logged for each row of each task."""
    folder = tmp_path_factory.mktemp("lm-eval")
    (rows := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
    for name, task in TASKS.items():
        settings = {"task": name, "doc_to_text": "start", "target_delimiter": ""} | data | task
        (folder / f"{name}.yaml").write_text(json.dumps(settings))
    server = f"model={model},base_url={url}/v1/completions,tokenizer_backend=huggingface,max_retries=1,timeout=3600"
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", server]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--batch_size", "4"]
    command += ["--log_samples", "--output_path", folder / "out"]
    environment = {"PYTHONPATH": os.path.abspath(os.environ["LM_EVAL"]), "OPENAI_API_KEY": "key"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run(command, env=os.environ | environment, cwd=folder, check=True)
    return {name: read_samples(folder / "out", name) for name in TASKS}


def read_samples(folder: Path, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    return sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda sample: sample["doc_id"])


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def real_stock(model):
    """Each weight becomes float32 only while it is used, which halves the memory."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    for module in list(stock.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, Float32(), unsafe=True)
    return stock


@torch.no_grad()
def test_log_likelihoods_are_those_of_stock_transformers(samples, real_stock, tokenizer):
    differences = []
    for row, sample in zip(ROWS, samples["choose"], strict=True):
        known = len(tokenizer.encode(row["start"], add_special_tokens=False))
        for end, (likelihood, is_greedy) in zip(row["ends"], sample["filtered_resps"], strict=True):
            tokens = torch.tensor(tokenizer.encode(row["start"] + end, add_special_tokens=False))
            scores = real_stock(tokens[None]).logits[0, known - 1 : -1].log_softmax(1)
            differences.append(abs(float(likelihood) - scores.gather(1, tokens[known:, None]).sum().item()))
            assert str(is_greedy) == str(scores.argmax(1).equal(tokens[known:]))
    print(f"The largest difference in a log-likelihood is {max(differences):.1e}.")
    assert max(differences) < 1e-3


def test_generations_are_those_of_stock_transformers(samples, real_stock, tokenizer):
    for row, sample in zip(ROWS, samples["write"], strict=True):
        prompt = tokenizer(row["start"], add_special_tokens=False, return_tensors="pt")
        (tokens,) = real_stock.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert sample["filtered_resps"] == [text.removeprefix(row["start"]).partition(STOP)[0]]
