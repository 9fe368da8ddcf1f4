"""The readers of quantised checkpoints, against the libraries that write them: `make test-packers`."""

import importlib
import importlib.util
import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from families import write_tokenizer
from packers import mxfp4, save
from pipelines import logits_of, open_meta_model
from potluck.checkpoint.packed.schemes import MLX_FAMILIES, check_scheme
from potluck.checkpoint.shards import index_folder
from potluck.model.values import read_whole
from potluck.model.weight_map import Source
from sweep_families import LONG, prepare

_NOT_FOR_PACKING = (
    "pcre",
    "logbar",
    "device_smi",
    "tokenicer",
    "threadpoolctl",
    "omegaconf",
    "defuser",
    "pulp",
    "torchao",
)

_OLDER = {
    **{family: {"full_attention_interval": 2} for family in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 8},
    "deepseek_v2": {"rope_scaling": {"factor": 1.0, "type": "yarn"}},
    "lfm2": {"block_dim": 64, "block_ff_dim": 96},
}


def load(name, *skipped):
    """A module, without the `skipped` packages' own code, which would import all of a library and its kernels."""
    for package in _NOT_FOR_PACKING:
        if package not in sys.modules and not importlib.util.find_spec(package):
            sys.modules[package] = mock.MagicMock(
                __name__=package, __spec__=importlib.machinery.ModuleSpec(package, None)
            )
    for package in skipped:
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def rounded(weight, bits, group, act_order=False):
    """A linear layer with the nearest values that have such levels; their scales and zero points; and the groups."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups = (order if act_order else order.sort().values) // group
    by_group = weight.float()[:, groups.argsort(stable=True)].unflatten(1, (-1, group))
    scales = ((by_group.amax(2) - by_group.amin(2)) / (2**bits - 1)).half().float()
    zeros = (-by_group.amin(2) / scales).round().clamp(1, 2**bits - 1)  # AutoGPTQ cannot pack 0
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.data = (levels - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros, groups.int()


# Each of these gives a matrix's tensors, the config's settings, and the values that the library takes them to have.


def autoawq(weight, group):
    gemm = load("awq.modules.linear.gemm", "awq", "awq.modules", "awq.modules.linear")
    linear, scales, zeros, _ = rounded(weight, 4, group)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T
    return layer.state_dict(), {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, values


def autogptq(weight, bits, group, act_order):
    library = load("auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq", "auto_gptq.nn_modules")
    layer = library.QuantLinear(bits, group, *weight.shape[::-1], False)
    layer.pack(*rounded(weight, bits, group, act_order))
    values = layer(torch.eye(weight.shape[1])).T
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return layer.half().state_dict(), settings, values


def gptqmodel(weight, bits, group, act_order, format):
    """It can pack a zero point of 0, with a borrow in the first version."""
    load("gptqmodel", "gptqmodel").DEBUG_ON = False
    load("gptqmodel.models._const", "gptqmodel.models")
    library = load("gptqmodel.nn_modules.qlinear.torch")
    layer = library.TorchLinear(bits, group, False, act_order, *weight.shape[::-1])
    linear, scales, zeros, groups = rounded(weight, bits, group, act_order)
    linear.weight[::3] += (zeros * scales)[::3, groups]
    zeros[::3] = 0
    layer.pack_original(linear, scales, zeros, groups)
    values = layer.float().dequantize_weight().T
    if format == "gptq":
        load("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module(
            layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return layer.half().state_dict(), settings | {"checkpoint_format": format}, values


def compressed_tensors(weight, format, **arguments):
    from compressed_tensors import BaseCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rule = quantization.QuantizationArgs(**arguments)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=rule)
    height, width = rule.block_structure or (len(weight) if rule.strategy == "tensor" else 1, rule.group_size)
    groups = weight.unflatten(1, (-1, width if width and width > 0 else weight.shape[1])).unflatten(0, (-1, height))
    state = {"weight": weight}
    if rule.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    factors = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), rule, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = factors
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    return tensors, json.loads(config.model_dump_json()), compressor.decompress(tensors, scheme)["weight"]


def modelopt(weight):
    package = "modelopt.torch.quantization"
    library = load(
        f"{package}.qtensor.nvfp4_tensor", "modelopt.torch", package, f"{package}.qtensor", f"{package}.backends"
    )
    packed, scales, factor = library.NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, values


def mlx(weight, **settings):
    import mlx.core as mx
    import numpy as np

    parts = mx.quantize(mx.array(weight.numpy()), **settings)
    tensors = {
        name: torch.from_numpy(np.array(part))
        for name, part in zip(("weight", "scales", "biases"), parts, strict=False)
    }
    return tensors, settings, torch.from_numpy(np.array(mx.dequantize(*parts, **settings, dtype=mx.float32)))


_packed = partial(compressed_tensors, format="pack-quantized", strategy="group", group_size=128)
_bytes = partial(compressed_tensors, format="int-quantized", num_bits=8)
_fp8 = partial(compressed_tensors, format="float-quantized", num_bits=8, type="float")
_fp4 = partial(compressed_tensors, num_bits=4, type="float")
PACKERS = [
    *(partial(autoawq, group=group) for group in (32, 128)),
    *(partial(autogptq, bits=bits, group=64, act_order=order) for bits in (4, 8) for order in (False, True)),
    *(
        partial(gptqmodel, bits=bits, group=128, act_order=bits == 4, format=format)
        for bits in (4, 8)
        for format in ("gptq", "gptq_v2")
    ),
    *(partial(_packed, num_bits=bits, symmetric=symmetric) for bits in (4, 8) for symmetric in (False, True)),
    partial(_packed, num_bits=4, strategy="channel", group_size=None, symmetric=False),
    *(partial(_bytes, strategy=strategy, symmetric=strategy == "channel") for strategy in ("channel", "tensor")),
    *(partial(_fp8, strategy=strategy) for strategy in ("channel", "tensor")),
    partial(_fp8, strategy="block", block_structure=[32, 128]),
    partial(
        _fp4, format="nvfp4-pack-quantized", strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn
    ),
    partial(_fp4, format="mxfp4-pack-quantized", strategy="group", group_size=32, scale_dtype=torch.uint8),
    partial(modelopt),
    *(
        partial(mlx, bits=bits, group_size=group)
        for bits, group in ((2, 32), (3, 64), (4, 128), (5, 64), (6, 32), (8, 64))
    ),
    *(partial(mlx, bits=4, group_size=group, mode=mode) for mode, group in (("mxfp4", 32), ("nvfp4", 16))),
]


@pytest.mark.parametrize(
    "packer", PACKERS, ids=lambda one: " ".join([one.func.__name__, *map(str, one.keywords.values())])
)
def test_a_matrix_has_the_values_that_its_library_gives_it(tmp_path, packer):
    weight = torch.randn(96, 384, generator=torch.Generator().manual_seed(0))
    tensors, settings, values = packer(weight)
    assert (values - weight).norm() < 0.5 * weight.norm() or packer.func is gptqmodel
    config = {"model_type": "llama", "quantization_config": settings}
    check_scheme(config, "it")
    folder = save(tmp_path, {f"m.{ending}": one for ending, one in tensors.items()}, **config)
    ours = read_whole(Source.of(index_folder(folder)["m.weight"]))
    torch.testing.assert_close(ours, values.float(), atol=1e-6, rtol=torch.finfo(values.dtype).eps)


def _as_published(family, folder):
    """mlx-lm reads some families' experts only as their makers saved them, and transformers saves them otherwise."""
    tensors = load_file(folder / "model.safetensors")
    if family == "gpt_oss":
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            parts, _ = mxfp4(tensors.pop(name).mT.shape)
            tensors[f"{name}_blocks"] = parts["weight_packed"].unflatten(2, (-1, 16))
            tensors[f"{name}_scales"] = parts["weight_scale"]
        save(folder, tensors, quantization_config={"quant_method": "mxfp4"})
    elif family == "qwen3_5_moe":
        sources = open_meta_model(folder)[1]
        fused = {name: read_whole(source) for name, source in sources.items() if ".experts." in name}
        tensors = {name: one for name, one in tensors.items() if ".experts." not in name}
        save(folder, tensors | {name.replace("model.", "model.language_model."): one for name, one in fused.items()})


def _for_mlx(settings):
    """mlx-lm wants settings under the names that published models have."""
    if text := settings.get("text_config"):
        tying = {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}
        return {"vocab_size": text["vocab_size"]} | settings | {"text_config": _for_mlx(text) | tying}
    rope = settings.get("rope_parameters") or {}
    older = {"rope_theta": 1e4, "partial_rotary_factor": rope.get("partial_rotary_factor", 1.0), "head_dim": 16}
    older |= {"rope_scaling": None, "tie_word_embeddings": False} | _OLDER.get(
        settings["model_type"].removesuffix("_text"), {}
    )
    if experts := settings.get("num_local_experts") or settings.get("num_experts"):
        older |= {"num_experts": experts, "num_local_experts": experts}
    return older | settings


@pytest.mark.parametrize("family", MLX_FAMILIES)
def test_a_family_that_mlx_has_converted_has_the_originals_weights(tmp_path, family):
    import mlx_lm

    prepare(family, original := tmp_path / "original")
    write_tokenizer(original)
    _as_published(family, original)
    sources = open_meta_model(original)[1]
    values = {name: read_whole(source) for name, source in sources.items()}
    stated = json.loads((original / "config.json").read_bytes())
    (original / "config.json").write_text(json.dumps(_for_mlx(stated)))
    converted = tmp_path / "mlx"
    mlx_lm.convert(str(original), str(converted), True, 32, 8, quant_predicate=lambda path, module: True)
    settings = json.loads((converted / "config.json").read_bytes())
    added = {key: settings[key] for key in ("quantization", "quantization_config")}
    (converted / "config.json").write_text(json.dumps({key: stated[key] for key in stated if key in settings} | added))
    ours = open_meta_model(converted)[1]
    assert any(source.parts[0].format.quantised for source in ours.values())
    for name, expected in values.items():
        assert (read_whole(ours[name]) - expected).norm() <= 0.02 * expected.norm(), name
    assert logits_of(converted, LONG[:5]).isfinite().all()
