"""The quantised copy in the cache."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
import transformers

import potluck
from families import load_stock, random_tokens, stock_logits
from potluck.checkpoint.locate import Checkpoint
from potluck.formats import Q4_0
from potluck.model import quantised
from potluck.model.files import ModelFiles
from potluck.model.forward_batch import ForwardBatch
from potluck.model.meta_model import MetaModel
from potluck.model.sizes import quantised_formats
from potluck.progress import silent

TOKENS = random_tokens(20, seed=6)


@pytest.fixture
def entry(llama_copy, own_cache, monkeypatch):
    """Makes the int4 copy, and returns its file and how many matrices had to be written."""
    monkeypatch.setattr(quantised, "_COMMIT_BYTES", 1)

    def make(progress=silent, name=str(llama_copy)):
        written = []
        with monkeypatch.context() as patch:
            patch.setattr(quantised, "_write", lambda *all, write=quantised._write: written.append(1) or write(*all))
            sources = ModelFiles(Checkpoint(name, progress=progress)).sources("int4")
        return sources["lm_head.weight"].parts[0].path, len(written)

    return make


@pytest.mark.parametrize(("quant", "tolerance"), [("int8", 1e-3), ("int4", 0.15)])
@pytest.mark.parametrize("family", ["llama3", "gpt2", "mixtral", "gpt_oss"])
def test_logits_are_those_of_stock_with_weights_rounded_by_gguf(tiny, family, quant, tolerance):
    stock = load_stock(tiny(family))
    stock.lm_head.weight = torch.nn.Parameter(stock.lm_head.weight.clone())
    for name, weight in stock.named_parameters():
        if (
            weight.dim() > 1
            and weight.shape[-2] >= 32
            and not any(part in name for part in ("embed", "wte", "wpe", "bias"))
        ):
            kind = gguf.GGMLQuantizationType["Q8_0" if quant == "int8" or "lm_head" in name else "Q4_0"]
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind))
    with potluck.load(tiny(family), device="cpu", quant=quant) as model:
        logits = model._loaded.pipeline.forward(TOKENS, ForwardBatch.text(0, 0, 20), range(20))
    # int4 also rounds activations, which may send a token to other experts.
    assert (logits - stock_logits(stock, TOKENS)).abs().amax(1).median() < tolerance


def test_a_router_that_is_a_plain_linear_layer_is_left_alone():
    meta = MetaModel(
        transformers.AutoConfig.for_model("hunyuan_v1_moe", num_hidden_layers=1, num_experts=64, head_dim=128)
    )
    left = {name for name, weight in meta.model.named_parameters() if weight.dim() > 1}
    assert left - set(quantised_formats(meta, Q4_0)) == {
        "model.embed_tokens.weight",
        "model.layers.0.mlp.gate.wg.weight",
    }


def test_it_is_made_once_and_only_damage_is_mended(entry, llama_copy):
    path, count = entry()
    whole = path.read_bytes()
    assert (count, entry(name=f"{llama_copy}/.")[1]) == (29, 0)
    path.write_bytes(whole[:50_000] + bytes(byte ^ 1 for byte in whole[50_000:54_096]) + whole[54_096:])
    assert 1 <= entry()[1] <= 2
    os.truncate(path, len(whole) - 10)
    assert (entry()[1], path.read_bytes()[-100:]) == (1, whole[-100:])
    path.unlink()
    assert (entry()[1], path.read_bytes()) == (29, whole)


@pytest.mark.parametrize("change", ["manifest", "version", "model"])
def test_an_unreadable_or_outdated_entry_is_made_again(entry, llama_copy, change):
    manifest = entry()[0].with_name("manifest.json")
    if change == "model":
        os.utime(llama_copy / "model.safetensors", ns=(1, 1))
    else:
        manifest.write_text(
            "{" if change == "manifest" else json.dumps(json.loads(manifest.read_text()) | {"version": 0})
        )
    assert entry()[1] == 29


def test_an_interrupted_run_resumes(entry):
    reports = []

    def interrupt(task, done, total):
        reports.extend([done] * (total > 1))
        if len(reports) == 10 and total > 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        entry(interrupt)
    path, count = entry()
    resumed = path.read_bytes()
    shutil.rmtree(path.parent)
    assert (count, resumed) == (19, entry()[0].read_bytes())


def test_a_second_process_waits_for_the_first(entry):
    """Another process tries the entry's lock while this one is writing."""
    folder, codes = entry()[0].parent, []
    shutil.rmtree(folder)
    attempt = [
        sys.executable,
        "-c",
        "import filelock, sys; filelock.FileLock(sys.argv[1]).acquire(timeout=0)",
        folder / "lock",
    ]

    def meanwhile(task, done, total):
        if total > 1 and not codes:
            codes.append(subprocess.run(attempt, capture_output=True).returncode)

    entry(meanwhile)
    assert [*codes, subprocess.run(attempt).returncode] == [1, 0]


def test_a_full_disk_is_found_before_the_work(entry, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(potluck.PotluckError, match=r"int4 copy .* the disk is full"):
        entry()
