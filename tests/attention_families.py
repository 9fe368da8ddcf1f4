"""Tiny checkpoints of the families whose layers share, compress or choose their keys, or take more than one vector."""

import pytest
import torch
import transformers

from families import COMMON, VOCABULARY, WINDOW, randomise, write_tokenizer

TOP_K = 8  # of an indexer. With few heads its scores would tie at zero, and any choice would be right

_SHARING = {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}
_GEMMA_MIXTURE = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED_EXPERTS = _EXPERTS | {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1, "n_shared_experts": 1}
_LATENT = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
_INDEXER = {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 16}

# name: (model_type, settings)
CONFIGS = {
    "gemma3n": ("gemma3n_text", _SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5] + [0.0] * 5}),
    "gemma4": ("gemma4_text", _SHARING | {"global_head_dim": 32, "use_double_wide_mlp": True}),
    "gemma4_moe": ("gemma4_text", _GEMMA_MIXTURE),
    "llama4": (
        "llama4_text",
        {
            "head_dim": 16,
            "attention_chunk_size": WINDOW,
            "floor_scale": 8,
            "attn_scale": 0.5,
            "num_local_experts": 4,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 96,
        },
    ),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek_v32": ("deepseek_v32", _LATENT | _INDEXER),
    "deepseek_v4": (
        "deepseek_v4",
        _EXPERTS
        | _INDEXER
        | {
            "index_topk": 3,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "partial_rotary_factor": 0.25,
            "q_lora_rank": 32,
            "o_lora_rank": 24,
            "o_groups": 2,
            "sliding_window": WINDOW,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
            "compress_ratios": [0, 4, 128, 4],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 7},
            "num_hash_layers": 2,
        },
    ),
    "glm4_moe": ("glm4_moe", _GROUPED_EXPERTS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "glm_moe_dsa": ("glm_moe_dsa", _LATENT | _INDEXER | {"indexer_types": ["full", "shared"] * 2}),
    "minimax_m2": ("minimax_m2", {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "minimax_m3": (
        "minimax_m3_vl_text",
        {
            "head_dim": 16,
            "rotary_dim": 8,
            "layer_types": ["full_attention", "indexed_attention"] * 2,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 32,
            "index_n_heads": 2,
            "index_head_dim": 16,
            "index_block_size": 3,
            "index_topk_blocks": 3,
        },
    ),
}
INDEXED = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m3")


def write_family(folder, name, **changes):
    if name in INDEXED and not hasattr(transformers.Cache, "update_compressed_states"):
        pytest.skip("indexers need a newer transformers")
    model_type, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings | changes)
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("tid2eid"):  # each token's experts
            buffer.copy_(torch.rand(VOCABULARY, config.n_routed_experts).topk(buffer.shape[1]).indices)
        elif buffer_name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.1 * torch.randn_like(buffer)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    return folder
