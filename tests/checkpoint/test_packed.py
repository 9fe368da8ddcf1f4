"""AWQ, GPTQ, compressed-tensors, NVFP4 and MLX checkpoints, against the values that were packed into them."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import packers
import potluck
from attention_families import write_family
from cards import kernel_card
from families import FAMILIES, load_stock, random_tokens, stock_logits, write_checkpoint, write_tokenizer
from hubs import open_hub
from packers import compressed_settings, pack_model, save
from pipelines import logits_of, open_pipeline
from potluck.checkpoint.locate import Checkpoint
from potluck.checkpoint.packed.schemes import check_scheme
from potluck.checkpoint.shards import index_folder
from potluck.errors import UnsupportedError, UsageError
from potluck.memory import disk, repack
from potluck.memory.disk import Reader
from potluck.model.files import ModelFiles
from potluck.model.forward_batch import ForwardBatch
from potluck.model.values import read_span, read_whole, sampled_rows
from potluck.model.weight_map import Source
from potluck.options import Resources
from potluck.planner.budget import least_tile_bytes
from potluck.training.export import ExportTarget, export
from potluck.units import MIB
from processes import forked
from tiny_configs import tiny_config

TOKENS = random_tokens(20, seed=1)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def gptq(bits=4, group=32, version=1, act_order=False):
    own = {"bits": bits, "group_size": group, "desc_act": act_order, "checkpoint_format": "gptq_v2"[: 3 * version + 1]}
    return partial(packers.gptq, bits=bits, group=group, version=version, act_order=act_order), GPTQ | own


def compressed(bits=4, group=32, symmetric=True, packed=True, **more):
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group if group > 0 else None}
    packer = partial(packers.compressed, bits=bits, group=group, symmetric=symmetric, packed=packed, **more)
    return packer, compressed_settings("pack-quantized" if packed else "int-quantized", weights)


def mlx(bits, group, mode="affine"):
    return partial(packers.mlx, bits=bits, group=group, mode=mode), {"bits": bits, "group_size": group, "mode": mode}


FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
# The packer, the config's settings, and the format that rows of 384 are read into.
SCHEMES = {
    "gptq": (*gptq(group=128), "affine4_128"),
    "gptq v2 with a short last group": (*gptq(group=256, version=2), "affine4_128"),
    "gptq in 8 bits by row": (*gptq(8, -1), "affine8_64"),
    "gptq in act-order": (*gptq(group=64, act_order=True), "affine4_64"),
    "gptq in 8 bits and act-order": (*gptq(8, version=2, act_order=True), "affine8_32"),
    "gptq whose module has its own settings": (gptq(8, 64)[0], GPTQ | {"dynamic": {"m": {"bits": 8}}}, "affine8_64"),
    "awq": (partial(packers.awq, group=128), AWQ | {"group_size": 128}, "affine4_128"),
    "awq in small groups": (packers.awq, AWQ, "affine4_32"),
    "compressed": (*compressed(group=128), "affine4_128"),
    "compressed with zero points": (*compressed(symmetric=False), "affine4_32"),
    "compressed in 8 bits": (*compressed(8, 128, symmetric=False), "affine8_64"),
    "compressed in act-order": (*compressed(group=64, act_order=True), "affine4_64"),
    "compressed int8": (*compressed(8, -1, packed=False), "affine8_64"),
    "compressed int8 with zero points": (*compressed(8, 32, False, False), "affine8_32"),
    "compressed nvfp4": (packers.nvfp4, compressed_settings("nvfp4-pack-quantized", FP4), "nvfp4_pairs"),
    "compressed mxfp4": (packers.mxfp4, compressed_settings("mxfp4-pack-quantized", FP4), "mxfp4_pairs"),
    "modelopt": (partial(packers.nvfp4, modelopt=True), {"quant_algo": "NVFP4"}, "nvfp4_pairs"),
    **{f"mlx in {bits} bits": (*mlx(bits, 64), f"affine{4 if bits < 5 else 8}_64") for bits in (2, 3, 4, 5, 6, 8)},
    "mlx mxfp4": (*mlx(4, 32, "mxfp4"), "mxfp4_pairs"),
    "mlx nvfp4": (*mlx(4, 16, "nvfp4"), "nvfp4_pairs"),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def one_matrix(folder, tensors, scheme):
    config = {"model_type": "llama", "quantization_config": scheme}
    check_scheme(config, "it")
    return index_folder(save(folder, {f"m.{ending}": one for ending, one in tensors.items()}, **config))["m.weight"]


@pytest.mark.parametrize("name", SCHEMES)
def test_any_part_of_a_matrix_has_exactly_the_packed_values(name, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_MADE_BYTES", 5000)
    monkeypatch.setattr(repack, "_READ_BYTES", 13000)
    packer, scheme, format = SCHEMES[name]
    tensors, values = packer((96, 384))
    stored, reader = one_matrix(tmp_path, tensors, scheme), Reader()
    assert stored.format.name == format
    assert torch.equal(read_whole(Source.of(stored)), values)
    assert torch.equal(reader.read_small(stored.item(37)), values[37])
    assert {f"m.{one}" for one in tensors} - {one.name for one in stored.extents()} <= {
        "m.weight_shape",
        "m.input_scale",
        "m.weight_packed",
    }

    @settings(max_examples=5)
    @given(st.integers(0, values.numel() - 1), st.integers(1, 15000))
    def check(start, count):
        assert torch.equal(read_span(reader, Source.of(stored), start, count), values.flatten()[start:][:count])

    check()


def test_a_module_takes_the_settings_that_name_it(tmp_path):
    """By their shapes, 4 bits in groups of 128 and 8 bits in groups of 64 are alike."""
    (_, most), (packer, own) = compressed(4, 128), compressed(8, 64)
    most["config_groups"]["own"] = own["config_groups"]["group_0"] | {"targets": ["re:^m$"]}
    tensors, values = packer((8, 256))
    assert torch.equal(read_whole(Source.of(one_matrix(tmp_path, tensors, most))), values)


def assert_runs_as(folder, stock, **options):
    """Activations are rounded, which moves logits by a few hundredths of their spread."""
    expected = stock_logits(stock, TOKENS)
    assert (logits_of(folder, TOKENS, **options) - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()


@pytest.fixture
def packed_model(tiny, tmp_path):
    def make(family, packer, scheme):
        folder = shutil.copytree(tiny(family), tmp_path / "model")
        packed, plain = pack_model(folder, packer)
        stock = load_stock(save(folder, plain))
        return save(folder, packed, quantization_config=scheme), stock

    return make


@pytest.mark.parametrize(
    ("family", "packer", "scheme", "ram_bytes"),
    [
        ("qwen3_moe", packers.awq, AWQ, 0),
        ("qwen3_moe", *gptq(act_order=True), 1 << 30),
        ("qwen2", *compressed(act_order=True), 0),
    ],
    ids=["awq", "gptq in act-order", "compressed in act-order"],
)
def test_a_model_runs_as_its_values_do(packed_model, family, packer, scheme, ram_bytes):
    assert_runs_as(*packed_model(family, packer, scheme), ram_bytes=ram_bytes)


def test_a_card_sorts_the_inputs_of_a_model_in_act_order(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    packer, scheme = gptq(act_order=True)
    packed, plain = pack_model(write_checkpoint(tmp_path, "qwen3_moe", sizes, torch.float32), packer)
    expected = stock_logits(load_stock(save(tmp_path, plain)), TOKENS[:3])
    with open_pipeline(
        save(tmp_path, packed, quantization_config=scheme), cards=[kernel_card()], tile_bytes=MIB, loaded=True
    ) as pipeline:
        logits = pipeline.forward(TOKENS[:3], ForwardBatch.text(0, 0, 3), range(3))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_model_in_act_order_trains_and_exports_as_its_values_do(packed_model, tmp_path):
    folder, stock = packed_model("qwen2", *gptq(act_order=True))
    export(Checkpoint(str(folder)), None, ExportTarget(tmp_path / "plain", "float32"), Resources())
    assert torch.equal(stock_logits(load_stock(tmp_path / "plain"), TOKENS), stock_logits(stock, TOKENS))
    (tmp_path / "text.txt").write_text("the text " * 40)
    adapters = []
    for model in (folder, tmp_path / "plain"):
        out = tmp_path / f"{model.name} adapter"
        potluck.train(model, tmp_path / "text.txt", out, steps=2, seq_len=16, batch_size=1, lr=0.01, device="cpu")
        adapters.append(load_file(out / "adapter_model.safetensors"))
    torch.testing.assert_close(*adapters, atol=2e-3, rtol=0)


def test_a_matrix_with_its_inputs_first_is_read_once(tmp_path):
    model_type, _, dtype = FAMILIES["llama"]
    folder = write_checkpoint(tmp_path, model_type, {"intermediate_size": 32768, "num_hidden_layers": 1}, dtype)
    save(folder, pack_model(folder, packers.awq)[0], quantization_config=AWQ)
    files = ModelFiles(Checkpoint(str(folder)))
    files.fetch()
    sources = files.sources(None)
    largest = max(part.size_bytes for source in sources.values() for part in source.parts)
    assert largest > MIB and least_tile_bytes(files.info(None)) >= largest
    assert not any(one.name.endswith("qweight") for row in sampled_rows(sources) for one in row.extents())


def test_mlx_with_stacked_experts_and_settings_for_single_modules(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    plain, packed, scheme = load_file(folder / "model.safetensors"), {}, {"bits": 4, "group_size": 32}
    for name, tensor in dict(plain).items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 1:
            packed[name] = tensor
            continue
        if ".experts." not in name:
            scheme[module] = own = {"bits": 8, "group_size": 64} if module.endswith(("gate", "lm_head")) else True
            parts, plain[name] = packers.mlx(tensor.shape, *(own.values() if own is not True else ()))
        elif ".experts.0." in name:
            parts, values = packers.mlx((12, *tensor.shape))
            plain |= {name.replace(".experts.0.", f".experts.{number}."): one for number, one in enumerate(values)}
            module = module.replace("experts.0", "switch_mlp")
        else:
            continue
        packed |= {f"{module}.{ending}": part for ending, part in parts.items()}
    stock = load_stock(save(folder, plain))
    assert_runs_as(save(folder, packed, quantization=scheme), stock, ram_bytes=0)


def test_deepseek_v4s_fp8_and_fp4_with_powers_of_two_as_scales(tmp_path):
    folder = write_family(tmp_path / "model", "deepseek_v4", o_lora_rank=32, moe_intermediate_size=32)
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        if ".experts." in name:
            parts, plain[name] = packers.mxfp4(tensor.shape)
            packed[name], codes = parts["weight_packed"].view(torch.int8), parts["weight_scale"]
        elif module.endswith(("wq_a", "wq_b", "wo_a", "wo_b", "w1", "w2", "w3")):
            codes = torch.randint(118, 122, [size // 32 for size in tensor.shape], dtype=torch.uint8)
            scales = torch.kron(codes.view(torch.float8_e8m0fnu).float(), torch.ones(32, 32))
            packed[name] = (tensor / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
            plain[name] = packed[name].float() * scales
        else:
            continue
        packed[f"{module}.scale"] = codes.view(torch.float8_e8m0fnu)
    assert {torch.int8, torch.float8_e4m3fn} < {one.dtype for one in packed.values()}
    expected = stock_logits(load_stock(save(folder, plain)), TOKENS)
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    save(folder, plain | packed, quantization_config=scheme, expert_dtype="fp4")
    torch.testing.assert_close(logits_of(folder, TOKENS, ram_bytes=0), expected, atol=3e-4, rtol=0)


def test_an_export_drops_the_scheme_that_a_wrapper_leaves_to_its_text_model(tmp_path):
    if "kimi_k25" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    transformers.AutoModelForImageTextToText.from_config(tiny_config("kimi_k25")).save_pretrained(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    config = json.loads((tmp_path / "model" / "config.json").read_bytes())
    config["text_config"]["quantization_config"] = compressed()[1]
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    export(Checkpoint(str(tmp_path / "model")), None, ExportTarget(tmp_path / "plain", "float32"), Resources())
    assert "quantization" not in (tmp_path / "plain" / "config.json").read_text()


INT4 = {"num_bits": 4, "type": "int", "group_size": 128}


@pytest.mark.parametrize(
    ("family", "scheme", "words"),
    [
        ("llama", {"quant_method": "hqq"}, "hqq"),
        ("llama", {"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes int8"),
        ("llama", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes fp4"),
        ("llama", GPTQ | {"bits": 3}, "gptq in 3 bits"),
        ("llama", GPTQ | {"dynamic": {"+:.*": {"group_size": 16}}}, "gptq in groups of 16"),
        ("llama", GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        ("llama", GPTQ | {"rotation": "hadamard"}, "rotation"),
        ("llama", GPTQ | {"lm_head": True, "desc_act": True}, "act-order in its head"),
        ("gpt2", GPTQ, "gptq in the gpt2 family"),
        ("llama", AWQ | {"version": "GEMV"}, "awq in the layout GEMV"),
        ("gpt_neox", AWQ, "scaled activations"),
        ("llama", compressed_settings("marlin-24", INT4), "marlin-24"),
        ("llama", compressed_settings("pack-quantized", INT4 | {"num_bits": 3}), "3 bits"),
        (
            "llama",
            compressed_settings("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse",
        ),
        ("llama", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("llama", {"bits": 8, "group_size": 32, "mode": "mxfp8"}, "MLX .mxfp8"),
        ("gpt2", {"bits": 4, "group_size": 64}, "MLX in the gpt2 family"),
    ],
)
def test_other_schemes_are_refused_by_name_without_their_weights(tiny, tmp_path, family, scheme, words):
    shutil.copy(tiny(family) / "config.json", tmp_path)
    save(tmp_path, {}, quantization_config=scheme).joinpath("model.safetensors").unlink()
    with pytest.raises(UnsupportedError, match=f"quantised with .*{words}"):
        potluck.load(tmp_path)


def test_modelopts_own_file_of_settings_is_checked(tiny, tmp_path):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    with pytest.raises(UnsupportedError, match="NVFP4_AWQ"):
        potluck.load(tmp_path)


def test_modelopt_may_quantise_only_the_kv_cache(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    assert ModelFiles(Checkpoint(str(folder))).sources(None)


@pytest.mark.parametrize(("dtype", "words"), [(torch.float8_e5m2, "as F8_E5M2"), (torch.int8, "stored as int8")])
def test_a_type_that_only_the_headers_show_is_refused_before_the_download(tiny, tmp_path, dtype, words):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    with open_hub(save(folder, tensors | {name: tensors[name].to(dtype)})) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        code, _, err = forked("run", "owner/model", "Hi", "--device", "cpu", env=env)
    assert (code, words in err, "model.safetensors" in hub.whole) == (2, True, False), err


def test_tensors_that_would_give_wrong_answers_are_refused(tmp_path):
    tensors, _ = packers.gptq((32, 64), act_order=True)
    for changes, scheme, words in [
        ({}, GPTQ, "config.json says otherwise"),
        ({"g_idx": (torch.arange(64) % 3 == 0).int()}, GPTQ | {"desc_act": True}, "unequal sizes"),
        ({"lora_up": torch.ones(3)}, GPTQ, "has m.lora_up"),
        ({}, {}, "whether with GPTQ or AWQ"),
    ]:
        with pytest.raises(UnsupportedError, match=words):
            read_whole(Source.of(one_matrix(tmp_path, tensors | changes, scheme)))


@settings(max_examples=40)
@given(st.sampled_from(list(SCHEMES)), st.data())
def test_a_damaged_matrix_is_refused_or_can_be_read(tmp_path_factory, name, data):
    packer, scheme, _ = SCHEMES[name]
    tensors, _ = packer((32, 256))
    ending = data.draw(st.sampled_from(sorted(tensors)))
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 4, 8, 32, 256]), max_size=3))
    dtype = data.draw(st.sampled_from([tensors[ending].dtype, torch.int32, torch.uint8, torch.float16]))
    tensors[ending] = torch.zeros(shape, dtype=dtype)
    try:
        stored = one_matrix(tmp_path_factory.mktemp("damaged"), tensors, scheme)
        if stored.recipe:
            assert read_whole(Source.of(stored)).shape == stored.shape
    except UsageError:
        pass


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "awq", "bits": "4"}, "'4' as its bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128.0}, "128.0 as its group size"),
        ({"bits": None}, "None as its bits"),
        ({"quant_method": "fp8", "weight_block_size": [float("nan"), 128]}, "nan as its block size"),
    ],
)
def test_a_size_that_is_not_an_integer_is_named(scheme, cause):
    with pytest.raises(UsageError, match=f"config.json of it has {cause}"):
        check_scheme({"model_type": "llama", "quantization_config": scheme}, "it")
