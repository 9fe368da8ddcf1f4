"""A transformers config from a GGUF header. Missing settings take llama.cpp's defaults."""

from collections.abc import Callable, Mapping
from typing import Any

from potluck.checkpoint.gguf.header import Items
from potluck.checkpoint.tensors import StoredTensor

FAMILIES = {
    "llama": "llama", "mistral3": "mistral", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2", "gemma3": "gemma3_text", "phi3": "phi3", "gpt-oss": "gpt_oss",
    "granite": "granite", "granitemoe": "granitemoe", "smollm3": "smollm3",
}  # fmt: skip
YARN = {
    "factor": "factor", "original_context_length": "original_max_position_embeddings", "yarn_truncate": "truncate",
    "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor",
    "yarn_log_multiplier": "mscale_all_dim",
}  # fmt: skip
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}  # the last layer of each has no window
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # the one size that scales its queries by another width
Config = dict[str, Any]
Tensors = Mapping[str, StoredTensor]
ReadValues = Callable[[StoredTensor], list[float]]


def config_of(fields: Mapping[str, Any], tensors: Tensors, values: ReadValues) -> Config:
    """The config. A missing setting raises KeyError, and an unsupported one NotImplementedError."""
    kind = fields["general.architecture"]
    own = {key.removeprefix(f"{kind}."): value for key, value in fields.items() if key.startswith(f"{kind}.")}
    own = {key: _plain(value) for key, value in own.items()}
    layers, width, heads = own["block_count"], own["embedding_length"], own["attention.head_count"]
    if not 0 < layers <= len(tensors) or not 0 <= own.get("expert_count", 0) <= 4096:
        raise ValueError("its layers or experts are past counting")
    config = {
        "model_type": FAMILIES[kind],
        "dtype": "bfloat16",
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": own.get("feed_forward_length") or own["expert_feed_forward_length"],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": own.get("attention.key_length") or width // heads,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "sliding_window": (own.get("attention.sliding_window") or None) if kind in (*_WINDOW_PERIODS, "phi3") else None,
        **{f"{name}_token_id": fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")},
        "pad_token_id": None,
    }
    if own.get("attention.causal") is False:
        raise NotImplementedError("attention that is not causal")
    config["rope_parameters"] = rope = _rope(kind, own, config, tensors, values)
    if "original_max_position_embeddings" in rope:
        config["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    if experts := own.get("expert_count"):
        config |= {"num_local_experts": experts, "num_experts_per_tok": own["expert_used_count"]}
        if kind == "qwen3moe":
            config |= {"moe_intermediate_size": tensors["blk.0.ffn_up_exps.weight"].shape[1], "norm_topk_prob": True}
        elif kind == "llama":
            config["model_type"] = "mixtral"
    if kind.startswith("granite"):
        if own.get("rope.scaling.finetuned") is False:
            raise NotImplementedError("attention without positions")
        config |= {
            "attention_multiplier": own.get("attention.scale") or config["head_dim"] ** -0.5,
            "embedding_multiplier": own.get("embedding_scale") or 1.0,
            "residual_multiplier": own.get("residual_scale") or 1.0,
            "logits_scaling": own["logit_scale"],
        }
    if kind in _WINDOW_PERIODS:
        config["layer_types"] = _layer_types(own, _WINDOW_PERIODS[kind])
    if kind in _LAYERS_OF_27B:
        config["query_pre_attn_scalar"] = width // heads if layers == _LAYERS_OF_27B[kind] else config["head_dim"]
        config |= {key: own.get(key) or None for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    if kind == "gemma3":
        local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 1e4)}
        config["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
    if kind == "mistral3" and (beta := own.get("attention.temperature_scale")):
        config["model_type"] = "ministral3"
        rope["llama_4_scaling_beta"] = beta
    return config


def _plain(value: Any) -> Any:
    """A setting as plain data. A list with the same value for every layer becomes that value."""
    if not isinstance(value, Items):
        return value
    values = value.values()
    return values[0] if len(set(values)) == 1 and type(values[0]) is not bool else values


def _layer_types(own: Mapping[str, Any], period: int) -> list[str]:
    pattern = own.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(own["block_count"])]
    return ["sliding_attention" if one and own.get("attention.sliding_window") else "full_attention" for one in pattern]


def _rope(kind: str, own: Mapping[str, Any], config: Config, tensors: Tensors, values: ReadValues) -> Config:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)}
    context = own["context_length"]
    scaling = {key.removeprefix("rope.scaling."): value for key, value in own.items() if "rope.scaling." in key}
    if (share := own.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]) != 1:
        if kind != "phi3":
            raise NotImplementedError("heads that are rotated in part")
        rope["partial_rotary_factor"] = share
    factor = scaling.get("factor") or own.get("rope.scale_linear") or 1.0
    method = scaling.get("type", "linear") if factor != 1 else "none"
    names = ["rope_freqs"] * 2 if "rope_freqs.weight" in tensors else ["rope_factors_short", "rope_factors_long"]
    if f"{names[0]}.weight" in tensors and method in ("none", "longrope"):
        # Llama 3's frequencies come as a list of divisors, which is longrope with nothing to switch to.
        short, long = (values(tensors[f"{name}.weight"]) for name in names)
        original = scaling.get("original_context_length", context)
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "factor": context / original,
            "attention_factor": scaling.get("attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    unusual = f"{names[0]}.weight" in tensors or scaling.get("attn_factor", 1) != 1
    if unusual or method not in ("none", "linear", "yarn") or scaling.get("yarn_ext_factor", 1) not in (1, -1):
        raise NotImplementedError(f"rope scaling of the kind {method}, with these settings")
    if method == "yarn":
        rope |= {"rope_type": "yarn", "original_max_position_embeddings": context, "truncate": kind != "gpt-oss"}
        rope |= {name: scaling[key] for key, name in YARN.items() if key in scaling}
        return rope | ({"mscale": 1.0} if "mscale_all_dim" in rope else {})
    return rope | ({"rope_type": "linear", "factor": factor} if method == "linear" else {})
