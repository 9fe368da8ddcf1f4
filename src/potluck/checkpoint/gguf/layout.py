"""Laying out a GGUF file, so that its tensors can be written a piece at a time."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from potluck.checkpoint.gguf.header import Header, read_header
from potluck.checkpoint.gguf.model import open_here
from potluck.checkpoint.gguf.names import HEAD_NORMS, INSIDE, OUTSIDE
from potluck.checkpoint.writer import Specs
from potluck.formats import BF16, F16, F32, Format
from potluck.units import round_up

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by family
ROPE_DIVISORS = "rope_freqs.weight"
_ALIGNMENT = 32


def name_in_gguf(name: str) -> str:
    stem, _, kind = name.rpartition(".")
    if stem in (outside := {own: theirs for theirs, own in OUTSIDE.items()}):
        return f"{outside[stem]}.{kind}"
    layer, _, part = stem.removeprefix("model.layers.").partition(".")
    return f"blk.{layer}.{next(theirs for theirs, own in (INSIDE | HEAD_NORMS).items() if own == part)}.{kind}"


def fields_of(config: Any, head_size: int, context: int) -> tuple[dict[str, Any], bool]:
    """A config as GGUF fields, and whether it needs ROPE_DIVISORS. NotImplementedError if llama.cpp cannot run it."""
    if config.hidden_act != "silu":
        raise NotImplementedError(f"it uses {config.hidden_act}")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None
    rope, scaling = dict(config.rope_parameters), {}
    kind, fixed = rope["rope_type"], rope.get("short_factor") == rope.get("long_factor")
    if kind in ("linear", "yarn"):
        scaling = {"type": kind, "factor": float(rope["factor"])}
    if kind == "yarn":
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0, "partial_rotary_factor": 1}
    usual["attention_factor"] = 1 if kind == "longrope" else -1
    odd = not fixed or any(rope.get(key) not in (None, value) for key, value in usual.items())
    if odd or kind not in ("default", "linear", "yarn", "llama3", "longrope"):
        raise NotImplementedError(f"it has rope scaling of the kind {kind}, with settings that GGUF has no place for")
    own = {
        # These architectures have no window in llama.cpp, so they are the same model only as far as it reaches.
        "context_length": min(context, window or context),
        "block_count": config.num_hidden_layers,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(rope["rope_theta"]),
        **{f"rope.scaling.{key}": value for key, value in scaling.items()},
    }
    architecture = ARCHITECTURES[config.model_type]
    has_divisors = kind in ("llama3", "longrope")
    if has_divisors and architecture != "llama":
        raise NotImplementedError(f"it has rope scaling of the kind {kind}")
    return {f"{architecture}.{key}": value for key, value in own.items()}, has_divisors


def lay_out(path: Path, family: str, fields: Mapping[str, Any], specs: Specs, format: Format) -> Header:
    """Write the header, and leave room for the tensors. `format` is that of most."""
    import gguf

    def kind(one: Format) -> str:
        return {F32: "F32", F16: "F16", BF16: "BF16"}.get(one, one.name.upper())

    writer = gguf.GGUFWriter(path, ARCHITECTURES[family])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if format == F32 else f"MOSTLY_{kind(format)}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in fields.items():
        if value != []:
            whole = gguf.GGUFValueType.UINT32 if type(value) is int else None
            writer.add_key_value(key, value, whole or gguf.GGUFValueType.get_type(value))
    sizes = {name: own.size_bytes(math.prod(shape)) for name, (shape, own) in specs.items()}
    for name, (shape, own) in specs.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], gguf.GGMLQuantizationType[kind(own)])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("r+b") as file:
        file.truncate(sum(round_up(size, _ALIGNMENT) for size in (path.stat().st_size, *sizes.values())))
    return read_header(path, *open_here(path))
