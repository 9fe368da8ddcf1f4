"""GGUF files against stock transformers."""

import functools
import shutil
import struct

import gguf
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import potluck
from blocks import IQ1_S
from families import FAMILIES, load_stock, random_tokens, stock_greedy, stock_logits, write_checkpoint
from ggufs import AS_PUBLISHED, write_gguf
from learning import assert_same, examples, gradients, learn, open_learner, stock_loss, with_peft
from pipelines import logits_of, open_meta_model
from potluck.backends.cpu.target import rounds_activations
from potluck.checkpoint.gguf import sets
from potluck.checkpoint.gguf.model import GgufModel
from potluck.checkpoint.locate import Checkpoint
from potluck.errors import UsageError
from potluck.formats import MXFP4, Q4_K, Q6_K, Q8_0

TOKENS = random_tokens(41, seed=1)
GREEDY = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    def write(name, **more):
        model_type, own, dtype = FAMILIES[name]
        return write_checkpoint(tmp_path_factory.mktemp(name), model_type, own | AS_PUBLISHED[name] | more, dtype)

    return functools.cache(write)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return write_gguf(tiny("llama"), tmp_path_factory.mktemp("plain") / "tiny.gguf")


def by_transformers(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_each_family_equals_its_original(published, tmp_path, family):
    path, expected = (
        write_gguf(published(family), tmp_path / "a.gguf"),
        stock_logits(load_stock(published(family)), TOKENS),
    )
    torch.testing.assert_close(logits_of(path, TOKENS, ram_bytes=0), expected, atol=3e-4, rtol=0)


MIXES = {
    "Q4_K_M": lambda name: Q6_K if "attn_v" in name or "embd" in name else Q4_K,
    "Q8_0": lambda name: Q8_0,
    "without kernels": lambda name: IQ1_S,
}


@pytest.mark.parametrize("mix", MIXES)
def test_quantised_files_agree_with_transformers_reading_them(published, tmp_path, mix):
    path = write_gguf(published("llama", **WIDE), tmp_path / "a.gguf", MIXES[mix])
    expected = stock_logits(by_transformers(path), TOKENS)
    error = (logits_of(path, TOKENS, ram_bytes=0) - expected).norm() / expected.norm()
    assert error < (0.03 if mix == "Q4_K_M" and rounds_activations(Q4_K) else 1e-4)


def test_gpt_oss_reads_its_mxfp4_experts_in_place(published, tmp_path):
    path = write_gguf(published("gpt_oss"), tmp_path / "a.gguf", lambda name: MXFP4 if "exps" in name else None)
    stock = load_stock(published("gpt_oss"))
    for tensor in (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name.endswith("exps.weight")):
        experts = stock.model.layers[int(tensor.name.split(".")[1])].mlp.experts
        places = {
            "gate": experts.gate_up_proj[..., ::2],
            "up": experts.gate_up_proj[..., 1::2],
            "down": experts.down_proj,
        }
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        places[tensor.name.split("_")[1]].data.copy_(values.transpose(1, 2))
    expected = stock_logits(stock, TOKENS)
    errors = (logits_of(path, TOKENS, ram_bytes=0) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < (0.02 if rounds_activations(MXFP4) else 1e-4)  # rounding may change a token's experts


def test_lora_gradients_equal_pefts_over_the_expanded_weights(published, tmp_path):
    path = write_gguf(published("llama", **WIDE), tmp_path / "a.gguf", lambda name: Q4_K)
    model, trained = with_peft(by_transformers(path), "all-linear")
    (loss := stock_loss(model, examples())).backward()
    with open_learner(path, full=False, ram_bytes=0) as pipeline:
        assert learn(pipeline, examples()) == pytest.approx(loss.item(), abs=1e-4)
        assert_same(gradients(pipeline), {name: one.grad for name, one in trained.items()})


def test_a_file_a_split_set_a_folder_and_a_blob_give_the_originals_answer(tiny, stock, plain, tmp_path):
    (folder := tmp_path / "modèle à deux" / "F32").mkdir(parents=True)
    first = write_gguf(tiny("llama"), folder / "a b.gguf", split_max_tensors=15)
    (folder.parent / "mmproj-F16.gguf").touch()
    turn = [{"role": "user", "content": "Hé"}]
    prompt = transformers.AutoTokenizer.from_pretrained(tiny("llama")).apply_chat_template(
        turn, add_generation_prompt=True
    )
    expected = stock_greedy(stock("llama"), prompt["input_ids"], 8)
    forms = [first, folder / "a b-00002-of-00003.gguf", folder.parent, shutil.copy(plain, tmp_path / "sha256-12ab")]
    for form, draft in zip([plain, *forms], [tiny("llama"), plain, "none", "none", "none"], strict=True):
        with potluck.load(form, device="cpu", draft=draft) as model:
            assert model.generate("Hé", **GREEDY).token_ids == expected
    forms[1].unlink()
    with pytest.raises(UsageError, match=r"00002-of-00003.*split into 3 files"):
        potluck.load(first)
    with pytest.raises(UsageError, match="one part of a split model"):
        potluck.load(first.rename(tmp_path / "renamed.gguf"))
    shutil.copy(plain, tmp_path)
    with pytest.raises(UsageError, match="holds several GGUF models"):
        potluck.load(tmp_path)


def test_damaged_settings_in_the_cache_are_made_again(plain):
    model = GgufModel([plain])
    model.make_tokenizer()
    files = {path: path.read_bytes() for path in model.folder.iterdir()}
    for path, data in files.items():
        path.write_bytes(data[:-1] + b"\xff")
    GgufModel([plain]).make_tokenizer()
    assert {path: path.read_bytes() for path in files} == files


def test_a_format_without_a_kernel_is_named_and_can_be_converted(published, tmp_path, recwarn):
    path = write_gguf(published("llama", **WIDE), tmp_path / "a.gguf", lambda name: IQ1_S)
    for quant in ("int8", None):
        with potluck.load(path, device="cpu", draft="none", quant=quant) as model:
            assert model._loaded.pipeline.stages[0].fused
        assert any("IQ1_S" in str(one.message) for one in recwarn) == (not quant)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "mamba"), "of the mamba family"),
        (lambda writer: writer.add_type("adapter"), "a LoRA adapter"),
        (lambda writer: writer.add_tokenizer_pre("novel"), "the pre-tokenizer novel"),
        (lambda writer: writer.add_tensor("blk.0.extra.weight", torch.ones(3).numpy()), "the tensor blk.0.extra"),
        (lambda writer: writer.add_rope_dimension_count(4), "rotated in part"),
        (lambda writer: writer.add_embedding_length(32), "do not match"),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "lacks 'block_count'"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tiny, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        potluck.load(write_gguf(tiny("llama"), tmp_path / "a.gguf", change=change))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qwen3moe.use_parallel_residual", True),
        ("qwen3moe.expert_weights_norm", True),
        ("qwen3moe.norm_top_k_prob", True),
        ("qwen3moe.expert_gating_func", 1),
        ("qwen3moe.attention.clamp_kqv", 0.0),
        ("qwen3moe.vision.block_count", 27),
        ("qwen3moe.mm.tokens_per_image", 256),
        ("qwen3moe.image_token_id", 7),
        ("split.tensors.count", 999),  # which a merged set keeps, whatever is done to it later
    ],
)
def test_a_key_that_changes_nothing_is_passed_over(published, tmp_path, key, value):
    def change(writer):
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    paths = write_gguf(published("qwen3_moe"), tmp_path / "a.gguf", change=change), tmp_path / "b.gguf"
    write_gguf(published("qwen3_moe"), paths[1])
    first, second = ((GgufModel([path]).folder / "config.json").read_bytes() for path in paths)
    assert first == second


def test_in_a_file_that_llama_cpp_saved_only_settings_that_were_never_set_are_passed_over(tiny, tmp_path):
    def saved(name, softcap):
        def change(writer):
            writer.add_uint32("llama.rescale_every_n_layers", 0)
            writer.add_float32("llama.expert_group_scale", 0.05)
            writer.add_float32("llama.attn_logit_softcapping", softcap)
            writer.add_array("xielu.alpha_n", [0.0, 0.0])

        return GgufModel([write_gguf(tiny("llama"), tmp_path / name, change=change)]).folder

    assert "softcap" not in (saved("a.gguf", 50) / "config.json").read_text()
    with pytest.raises(UsageError, match="attn_logit_softcapping = 20"):
        saved("b.gguf", 20)


def test_each_expert_is_a_part_of_its_own(published, tmp_path):
    """A quantised copy is known by its list of parts, so another list would make it again."""
    meta, sources, _ = open_meta_model(write_gguf(published("qwen3_moe"), tmp_path / "a.gguf"))
    down = sources["model.layers.0.mlp.experts.down_proj"]
    assert [part.shape for part in down.parts] == [down.shape[1:]] * meta.config.num_experts


START = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://", "Git LFS pointer"),
        (b"<html>not found</html>", "does not start like one"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, and the limit is 200,000"),
        (START + struct.pack("<IQ", 8, 2**40), "more than the limit of 64 MiB"),
        (START + struct.pack("<IIQ", 9, 8, 2**40), "items in a list"),
        (START + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9, "nested past the limit"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 32, 0, 2**50), "truncated"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 32, 99, 0), "type 99"),
    ],
)
def test_limits_and_damage(tmp_path, data, message):
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        Checkpoint(str(tmp_path / "a.gguf"))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 900) | st.integers(0, 8000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_changed_header_opens_inside_its_file_or_is_refused(plain, changes):
    data = bytearray(plain.read_bytes())
    for place, byte in changes:
        data[place] = byte
    try:
        model = GgufModel([plain], lambda _: (len(data), lambda offset, size: bytes(data[offset : offset + size])))
        model.make_tokenizer()
    except UsageError:
        return
    assert all(
        one.offset + one.size_bytes <= len(data) for tensor in model.tensors.values() for one in tensor.extents()
    )


FILES = ["M-Q4_K_M.gguf", "M-Q4_K_S.gguf", "m.q8_0.gguf", "M-UD-Q2_K_XL.gguf", "mmproj-F16.gguf", "README.md"]
FILES += ["F16/M-F16-00001-of-00002.gguf", "F16/M-F16-00002-of-00002.gguf", "M-BF16.gguf"]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [(None, [0]), ("q4_k_s", [1]), ("Q8_0", [2]), ("Q2_K_XL", [3]), ("F16", [6, 7]), ("M-BF16.gguf", [8])],
)
def test_a_tag_chooses_files(tag, chosen):
    assert sets.choose_in_repository("a/b", FILES, tag) == [FILES[index] for index in chosen]
    with pytest.raises(UsageError, match=r"has no Q4_K\. .*Q4_K_M, Q4_K_S"):
        sets.choose_in_repository("a/b", FILES, "Q4_K")


def test_a_part_that_a_repository_lacks_is_named():
    with pytest.raises(UsageError, match=r"lacks F16/M-F16-00002-of-00002\.gguf, one of the 2"):
        sets.choose_in_repository("a/b", FILES[:7], "F16")
