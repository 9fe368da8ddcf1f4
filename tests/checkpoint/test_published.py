"""Checkpoints in the forms that they are published in, against stock transformers."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import potluck
from families import COMMON, FAMILIES, load_stock, random_tokens, stock_logits, write_tokenizer
from pipelines import logits_of, open_meta_model
from potluck.checkpoint.pickled import index_pickled
from potluck.errors import UsageError
from potluck.memory.disk import Reader
from potluck.model.values import read_span, read_whole

TOKENS = random_tokens(20, seed=1)


def edit_config(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in dropped}))


def resave(folder, tensors):
    save_file(
        {name: one.contiguous().clone() for name, one in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def assert_runs_as(folder, stock):
    torch.testing.assert_close(logits_of(folder, TOKENS, ram_bytes=0), stock_logits(stock, TOKENS), atol=3e-4, rtol=0)


@pytest.fixture
def copy(tiny, tmp_path):
    def copied(family):
        return shutil.copytree(tiny(family), tmp_path / family), load_file(tiny(family) / "model.safetensors")

    return copied


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3", VISION | {"image_size": 28, "patch_size": 14}),
    "mistral3": ("mistral", VISION | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_in_a_wrapper_runs_and_trains_for_peft(tmp_path, wrapper):
    import peft

    family, vision = WRAPPERS[wrapper]
    text = COMMON | FAMILIES[family][1] | {"model_type": FAMILIES[family][0], "initializer_range": 0.12}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision, initializer_range=0.12)
    torch.manual_seed(0)
    stock = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    stock.save_pretrained(folder := tmp_path / "model")
    write_tokenizer(folder)
    assert_runs_as(folder, stock)
    read = {part.name for source in open_meta_model(folder)[1].values() for part in source.parts}
    assert not any("vis" in name or "projector" in name for name in read)

    (tmp_path / "text.txt").write_text("the text " * 40)
    potluck.train(
        folder, tmp_path / "text.txt", tmp_path / "out", steps=2, seq_len=16, batch_size=1, lr=0.05, device="cpu"
    )
    before = stock_logits(stock, TOKENS)
    adapted = peft.PeftModel.from_pretrained(load_stock(folder) if wrapper == "qwen3_5" else stock, tmp_path / "out")
    assert (stock_logits(adapted, TOKENS) - before).abs().max() > 0.01
    with potluck.load(folder, adapter=tmp_path / "out", device="cpu", draft="none") as model:
        prompt = model._loader.prompter.encode("the text", raw=True)
        answer = model.generate("the text", raw=True, temperature=0, max_tokens=8, ignore_eos=True).token_ids
    assert answer == stock_logits(adapted, prompt + answer[:-1])[len(prompt) - 1 :].argmax(1).tolist()


def test_mxfp4_experts(copy):
    (folder, tensors), generator = copy("gpt_oss"), torch.Generator().manual_seed(0)
    stock = load_stock(folder)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        stock.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    resave(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    assert_runs_as(folder, stock)
    source, values = open_meta_model(folder)[1][name], stock.get_parameter(name)
    assert torch.equal(read_whole(source), values)
    assert torch.equal(read_span(Reader(), source, 5000, 9000), values.flatten()[5000:14000])


@pytest.mark.parametrize(
    ("family", "ending", "block", "scheme"),
    [
        ("qwen3_moe", "_scale_inv", (48, 64), {"quant_method": "fp8", "weight_block_size": [48, 64]}),
        ("llama", "_scale", (1, 999), {"quant_method": "compressed-tensors", "format": "float-quantized"}),
        ("llama", "_scale", (999, 999), {"quant_method": "fp8"}),
    ],
    ids=["blocks", "rows", "whole"],
)
def test_fp8_with_scales(copy, family, ending, block, scheme):
    (folder, tensors), packed = copy(family), {}
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors[name].shape
        scales = 0.002 + 0.004 * torch.rand(-(-rows // block[0]), -(-columns // block[1]))
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
        packed[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        packed[name + ending], tensors[name] = (
            scales[0, 0] if block[0] == 999 else scales,
            packed[name].float() * spread,
        )
    resave(folder, tensors)
    stock = load_stock(folder)
    resave(folder, tensors | packed)
    edit_config(folder, quantization_config=scheme)
    assert_runs_as(folder, stock)
    del packed[name + ending]
    resave(folder, tensors | packed)
    with pytest.raises(UsageError, match="scales are missing"):
        open_meta_model(folder)


def test_bitsandbytes_nf4(copy):
    """The file has two random matrices as bitsandbytes 0.50.2 packed and expanded them. One's scales are quantised."""
    (folder, tensors), packed = copy("llama"), load_file(Path(__file__).with_name("nf4.safetensors"))
    for name in [name.removesuffix(".expanded") for name in packed if name.endswith(".expanded")]:
        tensors[name] = packed.pop(f"{name}.expanded")
    resave(folder, tensors)
    stock = load_stock(folder)
    resave(folder, tensors | packed)
    edit_config(
        folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    )
    assert_runs_as(folder, stock)
    span = read_span(Reader(), open_meta_model(folder)[1][name], 70, 1000)
    torch.testing.assert_close(span, tensors[name].flatten()[70:1070])


@pytest.mark.parametrize("form", ["zip", "before torch 1.6", "sharded"])
def test_pytorch_model_bin(llama_copy, stock, form):
    (llama_copy / "model.safetensors").unlink()
    state = stock("llama").state_dict()  # in which two names share a storage
    if form == "sharded":
        places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
        for file in set(places.values()):
            torch.save({name: state[name] for name in state if places[name] == file}, llama_copy / file)
        (llama_copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    else:
        torch.save(state, llama_copy / "pytorch_model.bin", _use_new_zipfile_serialization=form == "zip")
    assert_runs_as(llama_copy, stock("llama"))


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_runs_nothing(tmp_path, save):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    save({"a": Trap()}, tmp_path / "a.bin")
    with pytest.raises(UsageError, match=r"asks for '.*mkdir'"):
        index_pickled(tmp_path / "a.bin")
    assert not (tmp_path / "sprung").exists()


def test_a_pickled_tensor_that_overruns_its_storage_is_refused(tmp_path):
    path = tmp_path / "a.bin"
    torch.save({"a": torch.ones(7), "b": torch.ones(100)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"K\x07\x85", b"K\x08\x85"))  # the shape (7,) becomes (8,)
    with pytest.raises(UsageError, match="a lies outside its storage"):
        index_pickled(path)


@given(st.booleans(), st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_changed_pickle_opens_inside_its_file_or_is_refused(tmp_path_factory, zipped, changes):
    path = tmp_path_factory.getbasetemp() / "changed.bin"
    torch.save({"a": torch.ones(2, 3), "b": torch.ones(4).half()}, path, _use_new_zipfile_serialization=zipped)
    data = bytearray(path.read_bytes())
    for place, byte in changes:
        data[place % len(data)] = byte
    path.write_bytes(data)
    try:
        tensors = index_pickled(path)
    except UsageError:
        return
    assert all(0 <= one.offset <= len(data) - one.size_bytes for one in tensors)


def test_a_read_only_folder_of_links_with_spare_weights(llama_copy, stock, tmp_path):
    (folder := tmp_path / "mes modèles" / "snapshot").mkdir(parents=True)
    for path in llama_copy.iterdir():
        (folder / path.name).symlink_to(path)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "other.gguf"):
        (folder / name).write_bytes(b"never read")
    folder.chmod(0o555)
    before = sorted(tmp_path.rglob("*"))
    assert_runs_as(folder, stock("llama"))
    potluck.load(folder, device="cpu", quant="int8").close()
    assert sorted(tmp_path.rglob("*")) == before  # as root could write anyway


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_tied_weights_under_either_name_or_both(copy, stock, names):
    folder, tensors = copy("llama")
    table = tensors.pop("model.embed_tokens.weight")
    resave(folder, tensors | dict.fromkeys(names, table))
    assert_runs_as(folder, stock("llama"))


def test_experts_stored_fused(copy, stock):
    folder, _ = copy("qwen3_moe")
    resave(folder, stock("qwen3_moe").state_dict())
    assert_runs_as(folder, stock("qwen3_moe"))


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_old_spelling_of_rope_settings(copy, stock, key):
    (folder, _), rope = copy("llama3"), dict(FAMILIES["llama3"][1]["rope_parameters"])
    theta, rope[key] = rope.pop("rope_theta"), rope.pop("rope_type")
    edit_config(folder, "rope_parameters", rope_theta=theta, rope_scaling=rope)
    assert_runs_as(folder, stock("llama3"))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("pad", [None, "<|end|>"])
def test_a_template_in_the_tokenizers_config_with_any_padding(tiny, llama_copy, pad, named):
    template, path = (llama_copy / "chat_template.jinja").read_text(), llama_copy / "tokenizer_config.json"
    (llama_copy / "chat_template.jinja").unlink()
    template = (
        [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}] if named else template
    )
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"chat_template": template, "pad_token": pad}))
    edit_config(llama_copy, pad_token_id=pad and 257)
    answers = []
    for folder in (tiny("llama"), llama_copy):
        with potluck.load(folder, device="cpu", draft="none") as model:
            answers.append(model.generate("Hi", temperature=0, max_tokens=6, ignore_eos=True).token_ids)
    assert answers[0] == answers[1]


def test_a_token_past_the_tokenizers_reads_as_nothing(tiny):
    with potluck.load(tiny("llama"), device="cpu", draft="none") as model:
        prompter = model._loader.prompter
        assert prompter.decode([*prompter.encode("ab", raw=True), COMMON["vocab_size"] - 1]) == "ab"
