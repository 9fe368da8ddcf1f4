"""Which way a config.json says that its weights are quantised, and whether potluck can run that."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from potluck.checkpoint.safetensors import read_json
from potluck.errors import UnsupportedError, UsageError

Settings = Mapping[str, Any]
MODELOPT_FILE = "hf_quant_config.json"
READ = "AWQ, GPTQ, compressed-tensors, NVFP4, MXFP4, FP8, MLX, bitsandbytes NF4 and GGUF"

# mlx-lm changes some families' values as it converts them, so only those that were compared with it are read.
MLX_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "granite", "smollm3"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "glm4_moe", "minimax_m2", "deepseek_v2", "gpt_oss"),
    *("ministral3", "mistral3", "gemma3", "gemma4", "gemma4_text", "gemma", "glm4", "olmo3", "seed_oss"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_h", "lfm2", "hunyuan_v1_dense", "cohere2"),
)
_MLX_BITS = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,)}
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_SCALED_ACTIVATIONS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")  # by AutoAWQ
_INPUTS_FIRST = ("gpt2", "openai-gpt", "gpt_oss", "llama4", "llama4_text")  # whose matrices are (inputs, outputs)


class _NotWhole(Exception):
    """Its text is a value and what that stands for."""


def stated_config(folder: Path) -> Settings:
    """A folder's config.json, with the settings that older versions of ModelOpt kept in a file of their own."""
    config = read_json(folder / "config.json")
    if settings_of(config) or not (folder / MODELOPT_FILE).is_file():
        return config
    return config | {"quantization_config": read_json(folder / MODELOPT_FILE) | {"quant_method": "modelopt"}}


def settings_of(config: Settings) -> Settings:
    """Empty if the weights are not quantised. A wrapper may leave them to its text model."""
    text = config.get("text_config")
    own = config.get("quantization_config") or config.get("quantization")
    scheme = own or (text.get("quantization_config") if isinstance(text, dict) else None) or {}
    return scheme if isinstance(scheme, dict) else {"quant_method": scheme}


def method_of(settings: Settings) -> str:
    if "load_in_4bit" in settings:
        return "bitsandbytes"
    unnamed = "MLX" if "bits" in settings else "modelopt" if "quant_algo" in settings else "an unnamed scheme"
    return str(settings.get("quant_method", unnamed))


def check_scheme(config: Settings, name: str) -> None:
    if not (settings := settings_of(config)):
        return
    method = method_of(settings)
    if method not in _OBSTACLES:
        raise _refusal(name, method)
    try:
        obstacle = _OBSTACLES[method](settings, str(config.get("model_type")))
    except _NotWhole as error:
        raise UsageError(
            f"the config.json of {name} has {error}, which must be a plain integer. "
            "Mend it, or download the model again."
        ) from error
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(
            f"the config.json of {name} has {method} settings that make no sense. Download the model again."
        ) from error
    if method == "gptq" and settings.get("desc_act") and config.get("kv_lora_rank"):
        obstacle = "with act-order in latent attention"
    if obstacle:
        raise _refusal(name, f"{method} {obstacle}")
    if settings.get("transform_config"):
        raise UnsupportedError(f"{name} has rotated weights (transform_config). Use the original.")


def gptq_version(settings: Settings) -> str:
    named = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else str(named).lower()


def gptq_rules(settings: Settings) -> list[Settings]:
    """The settings for most modules, and those for the others."""
    return [settings, *({**settings, **own} for own in (settings.get("dynamic") or {}).values() if own)]


def _refusal(name: str, variant: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is quantised with {variant[:100]}, which potluck cannot run. It reads the usual kinds of {READ}. "
        "Use one of those, or the original."
    )


def _bitsandbytes(settings: Settings, family: str) -> str | None:
    kind = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "int8"
    return None if kind == "nf4" else str(kind)


def _gptq(settings: Settings, family: str) -> str | None:
    if (version := gptq_version(settings)) not in ("gptq", "gptq_v2"):
        return f"in the layout {version}"
    if settings.get("lm_head") and settings.get("desc_act"):
        return "with act-order in its head"
    return _from_gptqmodel(settings, family, (4, 8))


def _awq(settings: Settings, family: str) -> str | None:
    layouts = [settings.get(key) for key in ("version", "format", "checkpoint_format")]
    if other := next((str(one) for one in layouts if one and str(one).lower() != "gemm"), None):
        return f"in the layout {other}"
    if settings.get("backend") == "llm-awq":
        return "in the layout llm-awq"
    if not settings.get("zero_point", True) and not settings.get("sym"):
        return "without zero points"
    if family in _SCALED_ACTIVATIONS:
        return f"with scaled activations, as in the {family} family"
    return _from_gptqmodel({"bits": 4, **settings}, family, (4,))


def _from_gptqmodel(settings: Settings, family: str, bits: tuple[int, ...]) -> str | None:
    for rule in gptq_rules(settings):
        if extra := next((key for key in ("rotation", "adapter") if rule.get(key)), None):
            return f"with its setting {extra}"
        if rule.get("pack_dtype", "int32") != "int32":
            return f"in words of {rule['pack_dtype']}"
        if obstacle := _levels(rule["bits"], bits, rule.get("group_size")):
            return obstacle
    return _family(family)


def _compressed_tensors(settings: Settings, family: str) -> str | None:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"({sparsity})"
    if settings.get("format") not in _COMPRESSED_FORMATS:
        return f"({settings.get('format')})"
    for group in (settings.get("config_groups") or {}).values():
        format, weights = group.get("format") or settings["format"], group.get("weights")
        if not weights:
            continue
        if format not in _COMPRESSED_FORMATS:
            return f"({format})"
        for size in weights.get("block_structure") or ():
            _require_whole(size, "block size")
        if weights.get("type", "int") == "int":
            if weights.get("strategy") == "block":
                return "with integers in blocks"
            bits = (4, 8) if format == "pack-quantized" else range(2, 9)
            if obstacle := _levels(weights["num_bits"], tuple(bits), weights.get("group_size")):
                return obstacle
        if format != "float-quantized" and (obstacle := _family(family)):
            return obstacle
    return None


def _modelopt(settings: Settings, family: str) -> str | None:
    settings = settings.get("quantization", settings)
    algorithms = [settings["quant_algo"]]
    if algorithms == [None]:  # only the KV cache
        return None
    if algorithms == ["MIXED_PRECISION"]:
        algorithms = [layer["quant_algo"] for layer in settings["quantized_layers"].values()]
    return next((f"({one})" for one in algorithms if one not in _MODELOPT_ALGORITHMS), _family(family))


def _mlx(settings: Settings, family: str) -> str | None:
    if family not in MLX_FAMILIES:
        return f"in the {family} family"
    for rule in (settings, *(own for own in settings.values() if isinstance(own, dict))):
        mode = rule.get("mode", "affine")
        if mode not in _MLX_BITS or rule.get("global_scale"):
            return f"({mode})" if mode not in _MLX_BITS else "with a global scale"
        if obstacle := _levels(rule.get("bits", 4), _MLX_BITS[mode], mode == "affine" and rule.get("group_size")):
            return obstacle
    return None


def _levels(bits: int, known_bits: tuple[int, ...], group: int | None) -> str | None:
    """A group of None or -1 is a whole row."""
    _require_whole(bits, "bits")
    _require_whole(group or -1, "group size")
    if bits not in known_bits:
        return f"in {bits} bits"
    return f"in groups of {group}" if group and group > 0 and group % 32 else None


def _fp8(settings: Settings, family: str) -> None:
    for size in settings.get("weight_block_size") or ():
        _require_whole(size, "block size")


def _require_whole(value: object, meaning: str) -> None:
    if type(value) is not int:
        raise _NotWhole(f"{repr(value)[:40]} as its {meaning}")


def _family(family: str) -> str | None:
    return f"in the {family} family" if family in _INPUTS_FIRST else None


# Each says, in words that follow the method's name, what stands in the way of running these settings in a family.
_OBSTACLES: dict[str, Callable[[Settings, str], str | None]] = {
    "mxfp4": lambda settings, family: None,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "MLX": _mlx,
}
