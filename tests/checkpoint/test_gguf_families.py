"""Families whose tensors GGUF rearranges, and the meaning of keys. tests/llama_cpp has the converter's own files."""

import functools
import json

import gguf
import pytest
import torch
import transformers

import potluck
from blocks import kind_of, random_weights
from families import load_stock, random_tokens, stock_logits
from gguf_cases import CASES, CONVERTED, write_case
from ggufs import write_gguf
from learning import assert_same, examples, export, gradients, learn, open_learner, stock_loss, with_peft
from pipelines import logits_of, open_meta_model
from potluck.checkpoint.gguf.families import FAMILIES
from potluck.formats import Q4_K, Q6_K
from potluck.model.values import read_whole
from potluck.training.targets import choose_targets

TOKENS = random_tokens(20, seed=1)
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
WIDE = {"hidden_size": 256, "linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    def write(name, wide=False):
        if CASES[name][0] not in transformers.CONFIG_MAPPING:
            pytest.skip("this transformers lacks the family")
        folder = write_case(tmp_path_factory.mktemp(name) / "model", name, **(TWO_LAYERS | WIDE if wide else {}))
        export(folder, folder.with_suffix(".gguf"))
        return folder, folder.with_suffix(".gguf")

    return functools.cache(write)


def rewritten(path, new, change=lambda writer: None, data_of=lambda tensor: (tensor.data, tensor.tensor_type)):
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(new, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.arch")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        data, kind = data_of(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return new


def test_every_family_has_a_case_for_the_converter():
    assert {family.model_type for family in FAMILIES} <= CONVERTED


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_moe", "granite4_h_moe", "llama4"])
def test_a_model_comes_back_from_gguf_as_a_folder(exported, tmp_path, name):
    folder, path = exported(name)
    export(path, tmp_path / "back")
    original, back = load_stock(folder), load_stock(tmp_path / "back")
    torch.testing.assert_close(back.state_dict(), original.state_dict())
    torch.testing.assert_close(stock_logits(back, TOKENS), stock_logits(original, TOKENS), atol=1e-4, rtol=0)


def test_qwen3_5s_heads_are_in_the_order_in_which_transformers_reads_them(exported):
    folder, path = exported("qwen3_5", wide=True)
    if not hasattr(transformers.integrations, "gguf"):
        pytest.skip("this transformers cannot read the family from GGUF")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    torch.testing.assert_close(stock_logits(theirs, TOKENS), stock_logits(load_stock(folder), TOKENS))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_heads_out_of_order_are_used_in_place_in_blocks_that_span_them(exported, tmp_path, name):
    def blocks(tensor):
        format = {"attn_qkv": Q6_K, "attn_gate": Q4_K, "ssm_out": Q4_K}.get(tensor.name.split(".")[-2])
        if not format:
            return tensor.data, tensor.tensor_type
        data, _ = random_weights(format, *tensor.data.shape, 0, 0.06)
        return data.view(len(tensor.data), -1).numpy(), kind_of(format)

    def expanded(tensor):
        return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32

    folder, path = exported(name, wide=True)
    quantised = rewritten(path, tmp_path / "a.gguf", data_of=blocks)
    stock, sources = load_stock(folder), open_meta_model(rewritten(quantised, tmp_path / "b.gguf", data_of=expanded))[1]
    written = {key: read_whole(source) for key, source in open_meta_model(path)[1].items()}
    torch.testing.assert_close(written, dict(stock.state_dict()))
    stock.load_state_dict({key: read_whole(source) for key, source in sources.items()})
    expected = stock_logits(stock, TOKENS)
    assert (logits_of(quantised, TOKENS) - expected).norm() / expected.norm() < 0.1
    if name == "qwen3_next":
        return  # Qwen3.5 has both rows and columns out of order
    model, trained = with_peft(
        stock, choose_targets(open_meta_model(folder)[0], ())
    )  # in training, activations are not rounded
    (loss := stock_loss(model, examples())).backward()
    with open_learner(quantised, full=False) as pipeline:
        assert learn(pipeline, examples()) == pytest.approx(loss.item(), abs=1e-4)
        assert_same(gradients(pipeline), {key: one.grad for key, one in trained.items()})


def test_yarns_keys_mean_what_llama_cpp_takes_them_to_mean(tmp_path):
    def logits(change):
        return logits_of(write_gguf(folder, tmp_path / f"{len([*tmp_path.iterdir()])}.gguf", change=change), TOKENS)

    folder = write_case(tmp_path / "model", "attn_factor", num_hidden_layers=1)
    stock = load_stock(folder)
    with pytest.warns(UserWarning, match=r"yarn_attn_factor = 0\.878\. Like llama\.cpp"):
        unused = logits(lambda writer: writer.add_rope_scaling_yarn_attn_factor(0.878))
    torch.testing.assert_close(unused, stock_logits(stock, TOKENS), atol=3e-4, rtol=0)
    stock.model.rotary_emb.attention_scaling *= 0.878
    used = logits(lambda writer: writer.add_rope_scaling_attn_factors(0.878))
    torch.testing.assert_close(used, stock_logits(stock, TOKENS), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama4", "llama4.attention.novel_scale", 0.5),
        ("llama4", "llama4.expert_weights_scale", 2.5),
        ("llama4", "llama4.expert_weights_norm", True),
        ("llama4", "llama4.expert_gating_func", 1),
        ("llama4", "prism.hadamard.version", 1),
        ("llama4", "tokenizer.ggml.normalizer.lowercase", True),
        ("deepseek_v3", "deepseek2.expert_gating_func", 3),
        ("granite4_h_moe", "granitehybrid.ssm.group_count", 2),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(exported, tmp_path, name, key, value):
    kind = gguf.GGUFValueType.get_type(value)
    path = rewritten(exported(name)[1], tmp_path / "a.gguf", lambda writer: writer.add_key_value(key, value, kind))
    with pytest.raises(potluck.UnsupportedError, match=key):
        potluck.load(path)


@pytest.mark.parametrize(("key", "value"), [("hidden_act", "gelu"), ("attention_chunk_size", 64), ("attn_scale", 0.2)])
def test_a_setting_that_gguf_has_no_key_for_is_not_exported(exported, tmp_path, key, value):
    for path in exported("llama4")[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(potluck.UnsupportedError, match=f"it has {key} = {value}"):
        export(tmp_path, tmp_path / "a.gguf")


def test_hash_constants_come_from_the_keys_and_are_never_rounded(exported, tmp_path):
    folder, path = exported("qwen4_exp")
    torch.testing.assert_close(logits_of(path, TOKENS), stock_logits(load_stock(folder), TOKENS), atol=3e-4, rtol=0)
    with pytest.raises(potluck.UnsupportedError, match=r"would round .*layer_multipliers"):
        export(path, tmp_path / "back")


def test_deepseek_v4_as_it_was_published(exported, tmp_path):
    """Its first files count a draft layer that is neither in them nor among their blocks."""

    def change(writer):
        writer.add_nextn_predict_layers(1)
        writer.add_tokenizer_pre("joyai-llm")

    folder, path = exported("deepseek_v4")
    meta = open_meta_model(rewritten(path, tmp_path / "a.gguf", change))[0]
    assert len(meta.layers) == transformers.AutoConfig.from_pretrained(folder).num_hidden_layers
