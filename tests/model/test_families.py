"""Checkpoints saved in other ways, and families outside the parity test."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import potluck
from families import FAMILIES, load_stock, random_tokens, stock_greedy, stock_logits, write_checkpoint
from pipelines import open_pipeline
from potluck.model import attention_hooks
from potluck.model.forward_batch import ForwardBatch

TOKENS = random_tokens(12, seed=4)


def assert_equals_stock(folder):
    with open_pipeline(folder, ram_bytes=0) as pipeline:
        logits = pipeline.forward(TOKENS, ForwardBatch.text(0, 0, len(TOKENS)), range(len(TOKENS)))
    torch.testing.assert_close(logits, stock_logits(load_stock(folder), TOKENS), atol=3e-4, rtol=0)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "saving", [{"max_shard_size": "30KB"}, {"save_original_format": False}], ids=["sharded", "fused"]
)
def test_experts_however_they_were_saved(tmp_path, saving):
    assert_equals_stock(write_checkpoint(tmp_path, *FAMILIES["qwen3_moe"], **saving))


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}),
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}),
        lambda tensors: tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)}),
        lambda tensors: tensors.update({name: tensors[name].float() for name in list(tensors)[::3]}),
    ],
    ids=["tied under the head's name", "tied but stored twice", "no prefix", "mixed formats"],
)
def test_other_spellings(llama_copy, change):
    rewrite(llama_copy, change)
    assert_equals_stock(llama_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "have no model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"shape \[3\], not \[64\]"),
        (lambda tensors: tensors.update({name: tensors[name].to(torch.int8) for name in tensors}), "stored as int8"),
    ],
)
def test_weights_that_do_not_match(llama_copy, change, message):
    rewrite(llama_copy, change)
    with pytest.raises(potluck.UsageError, match=message):
        potluck.load(llama_copy)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),
        ("opt", {"ffn_dim": 96}),
        ("olmoe", {"num_experts": 8}),
        ("bloom", {}),
    ],
)
def test_another_family_runs_after_its_self_check(tmp_path, family, settings):
    write_checkpoint(tmp_path, family, settings, torch.bfloat16)
    with potluck.load(tmp_path, device="cpu") as model:
        tokens = model.generate("Hello", raw=True, max_tokens=6, ignore_eos=True).token_ids
        prompt = model._loader.prompter.encode("Hello", raw=True)
    assert tokens == stock_greedy(load_stock(tmp_path), prompt, 6)


def test_a_family_that_would_run_wrongly_fails_its_self_check(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "granite", {}, torch.bfloat16)
    monkeypatch.setattr(
        attention_hooks, "Rule", lambda scale, *rest, rule=attention_hooks.Rule: rule(scale * 1.05, *rest)
    )
    with pytest.raises(potluck.UnsupportedError, match=r"granite family.*differ"):
        potluck.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, not a causal"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "not a causal"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        ({"is_causal": False}, "llama family: its attention is not causal"),
        ({"model_type": "newfangled"}, "does not know .* newfangled"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
    ],
)
def test_other_kinds_of_model(llama_copy, settings, message):
    config = llama_copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(potluck.UnsupportedError, match=message):
        potluck.load(llama_copy)


def test_a_models_own_code_runs_only_when_trusted(llama_copy, tmp_path, stock, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    witness = tmp_path / "ran"
    (llama_copy / "own.py").write_text(
        f"import pathlib\nimport transformers\npathlib.Path({str(witness)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = llama_copy / "config.json"
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "auto_map": classes}))
    with pytest.raises(potluck.UsageError, match="--trust-remote-code"):
        potluck.load(llama_copy)
    assert not witness.exists()
    with potluck.load(llama_copy, device="cpu", trust_remote_code=True) as model:
        tokens = model.generate("Hello", raw=True, max_tokens=4, ignore_eos=True).token_ids
        assert tokens == stock_greedy(stock("llama"), model._loader.prompter.encode("Hello", raw=True), 4)
    assert witness.exists()
