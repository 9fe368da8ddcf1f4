"""Tiny checkpoints of every family that GGUF is read for. What GGUF has no key for is as in the published models."""

import copy
import json

import torch
import transformers

from families import COMMON, FAMILIES, VOCABULARY, randomise, write_tokenizer
from ggufs import AS_PUBLISHED
from tiny_configs import tiny_config

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
_SLIDING = {"head_dim": 16, "sliding_window": 6}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
_LINEAR = FAMILIES["qwen3_5"][1] | {"linear_num_value_heads": 6}  # with 4, the order of heads is its own inverse
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 12, "shared_expert_intermediate_size": 64}
_MROPE = {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_ROUTED = _EXPERTS | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_DENSE_FIRST = {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_HEADS = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 16}
_LATENT = _ROUTED | _DENSE_FIRST | _HEADS | {"q_lora_rank": 64}
_V3 = _LATENT | {"scoring_func": "sigmoid", "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_INDEXER = {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 16}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_GRANITE4 = _GRANITE | {"shared_intermediate_size": 96, "num_local_experts": 0, "num_experts_per_tok": 0}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
_HYBRID = _GRANITE4 | _MAMBA | {"layer_types": ["mamba", "attention", "mamba", "mamba"]}
_NEMOTRON = {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
_CONV = {"layer_types": ["conv", "full_attention", "conv", "conv"]}
_GEMMA4 = _SLIDING | {
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCABULARY,
}

# name: (model_type, settings)
CASES = {name: (FAMILIES[name][0], FAMILIES[name][1] | own) for name, own in AS_PUBLISHED.items()} | {
    # As in DeepSeek-R1-0528-Qwen3-8B. Neither transformers nor llama.cpp uses the factor.
    "attn_factor": ("qwen3", {"head_dim": 16, "rope_parameters": _YARN | {"attn_factor": 0.878}}),
    "smollm3": ("smollm3", {}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 4}),
    "granitemoeshared": ("granitemoeshared", _GRANITE | {"num_local_experts": 4, "shared_intermediate_size": 32}),
    "granite4": ("granitemoehybrid", _GRANITE4 | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"}),
    "granite4_h": ("granitemoehybrid", _HYBRID),
    "granite4_h_moe": (
        "granitemoehybrid",
        _HYBRID | {"shared_intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "qwen3_next": ("qwen3_next", _LINEAR | _QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5_text", _LINEAR | {"rope_parameters": _MROPE}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _LINEAR | _QWEN_EXPERTS | {"rope_parameters": _MROPE}),
    "qwen4_exp": (
        "qwen4_exp_text",
        _LINEAR
        | _QWEN_EXPERTS
        | {"rope_parameters": _MROPE, "output_gate_type": "sigmoid", "hc_lowrank": 32, "seed": 7}
        | {"ple_layer_ids": [1], "heads_per_ngram": 2, "split_ngram_parts": 2, "ngram_vocab_size_base": 300}
        | {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32}
        | {"indexer_budget": 16, "indexer_compress_ratio": 2},
    ),
    "glm4_moe": ("glm4_moe", _ROUTED | _DENSE_FIRST | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"scoring_func": "sigmoid", "rms_norm_eps": 1e-6}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _LATENT | _INDEXER | {"rms_norm_eps": 1e-6, "indexer_types": ["full", "shared", "full", "full"]},
    ),
    "glm5_next": (
        "glm5_next_text",
        _LATENT
        | _INDEXER
        | {"qk_rope_head_dim": 0, "index_kpool": 2, "swiglu_limit": 1.5, "mla_use_nope": True}
        | {"layer_types": ["linear_attention", "indexed_attention"] * 2, "mlp_layer_types": ["dense", *["sparse"] * 3]}
        | {
            "linear_attn_config": {
                "head_dim": 16,
                "num_heads": 4,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -4.0,
            }
        },
    ),
    "deepseek_v2": (
        "deepseek_v2",
        _LATENT | {"n_group": 1, "topk_group": 1, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3": ("deepseek_v3", _V3),
    "deepseek_v32": ("deepseek_v32", _V3 | _INDEXER),
    "deepseek_v4": (
        "deepseek_v4",
        _EXPERTS
        | _INDEXER
        | {"n_routed_experts": 12, "num_key_value_heads": 1, "head_dim": 192, "qk_rope_head_dim": 64, "index_topk": 6}
        | {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "sliding_window": 6, "num_hash_layers": 2}
        | {"compress_ratios": [0, 4, 128, 4], "rope_parameters": _YARN, "index_head_dim": 128, "swiglu_limit": 1.5},
    ),
    "minimax_m3": (
        "minimax_m3_vl_text",
        {"head_dim": 16, "rotary_dim": 8, "partial_rotary_factor": 0.5, "scoring_func": "sigmoid"}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "shared_intermediate_size": 32}
        | {"dense_intermediate_size": 96, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
        | {"layer_types": ["full_attention", "indexed_attention"] * 2, "index_n_heads": 2, "index_head_dim": 16}
        | {"index_block_size": 4, "index_topk_blocks": 3},
    ),
    "kimi_linear": (
        "kimi_linear",
        _HEADS
        | {"num_experts": 12, "num_experts_per_token": 3, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
        | {"moe_router_activation_func": "sigmoid", "rms_norm_eps": 1e-6}
        | {
            "linear_attn_config": {
                "head_dim": 16,
                "num_heads": 4,
                "short_conv_kernel_size": 4,
                "full_attn_layers": [2],
                "kda_layers": [1, 3, 4],
            }
        },
    ),
    "minimax_m2": (
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 12, "num_experts_per_tok": 3, "scoring_func": "sigmoid"},
    ),
    "llama4": (
        "llama4_text",
        {"head_dim": 16, "intermediate_size": 32, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2}
        | FAMILIES["llama3"][1],
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON
        | _ROUTED
        | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 32, "moe_shared_expert_intermediate_size": 64},
    ),
    "lfm2": ("lfm2", _CONV | {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _CONV | _EXPERTS | {"num_experts": 12, "num_dense_layers": 1}),
    # llama.cpp has the published sizes built in, and with them that the first 20 layers have their own keys.
    "gemma3n": (
        "gemma3n_text",
        _SLIDING
        | {
            "num_hidden_layers": 25,
            "intermediate_size": 512,
            "num_kv_shared_layers": 5,
            "vocab_size_per_layer_input": VOCABULARY - 8,
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"final_logit_softcapping": 3.0},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"final_logit_softcapping": 30.0},
    ),
}
CONVERTED = {model_type for model_type, _ in CASES.values()}


def write_case(folder, name, **more):
    model_type, settings = CASES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(COMMON | settings | more))
    if name == "glm5_next":
        config = transformers.Glm5NextConfig(text_config=config, vision_config=tiny_config(name).vision_config)
    torch.manual_seed(0)
    model = randomise(_auto_class(name).from_config(config))
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):  # each token's experts
            tensor.copy_(torch.rand(VOCABULARY, config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif key.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
            tensor += 0.1 * torch.randn_like(tensor)
        elif name == "gemma3n" and tensor.dim() > 1:  # or its 25 layers magnify every rounding
            tensor *= 0.25
    model.save_pretrained(folder)
    write_tokenizer(folder)
    _fill_vocabulary(folder / "tokenizer.json")
    return folder


def load_case(folder, name):
    return _auto_class(name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _auto_class(name):
    return transformers.AutoModelForImageTextToText if name == "glm5_next" else transformers.AutoModelForCausalLM


def _fill_vocabulary(path):
    """llama.cpp takes no byte pairs without merges, and its converter no Gemma with spare embeddings."""
    saved = json.loads(path.read_bytes())
    pairs = [["~", letter] for letter in "abcdefghijklmnopqrstuvwxyz"[: VOCABULARY - 258]]
    added = ["<|start|>", "<|end|>", *map("".join, pairs)]
    saved["model"]["vocab"] |= {token: index for index, token in enumerate(added, 256)}
    saved["model"]["merges"] = pairs
    path.write_text(json.dumps(saved), "utf-8")
