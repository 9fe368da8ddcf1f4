"""A tiny config for any family of transformers: its default config, shrunk, with a layer of each kind that it has."""

import copy
import dataclasses

import transformers

from families import VOCABULARY, WINDOW

LAYERS = 4

# A size, and the settings that take it in whichever family has them. Windows, chunks and an indexer's choices are all
# shorter than the texts that are compared.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab ngram_vocab_size_base"),
    (256, "max_position_embeddings n_positions n_ctx max_seq_len context_length"),
    (64, "hidden_size n_embd d_model emb_dim embedding_dim adapter_in_dim adapter_out_dim adapter_input_size"),
    (64, "hidden_size_global projector_hidden_size vision_hidden_size"),
    (96, "intermediate_size ffn_dim dff dim_ff ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    (96, "first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"),
    (32, "shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size router_hidden_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim swa_head_dim dim_head kv_channels attention_head_size"),
    (8, "rotary_dim d_rel gated_norm_rank laurel_rank hc_lowrank adapter_rank loop_gate_rank"),
    (16, "hidden_size_per_layer_input rel_extent"),
    (WINDOW, "sliding_window sliding_window_size attention_window_size attention_chunk_size window_size"),
    (12, "num_experts num_local_experts n_routed_experts moe_num_experts"),  # past 10, the order of names is wrong
    (3, "num_experts_per_tok moe_k"),
    (1, "first_k_dense_replace num_dense_layers"),
    (32, "kv_lora_rank q_lora_rank o_lora_rank"),
    (16, "qk_nope_head_dim v_head_dim index_head_dim indexer_head_dim"),
    (8, "qk_rope_head_dim index_topk indexer_budget index_n_heads indexer_n_heads index_num_heads"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim"),
    (4, "linear_num_value_heads linear_num_heads"),
    (2, "linear_num_key_heads n_groups o_groups"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size block_size"),
    (1, "depth"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_TOKENS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
_PER_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "layers_block_type")
_LATENT_WINDOW = {
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 32,
    "swa_kv_lora_rank": 32,
    "swa_head_dim": 24,
    "swa_qk_nope_head_dim": 16,
    "swa_v_head_dim": 16,
}
_INDEXED = {"indexer_kv_heads": 1, "indexer_compress_ratio": 2}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "split_ngram_parts": 2}
_INKLING = {"unpadded_vocab_size": 264, "n_layers_per_attn_res_block": 2}
_SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_CONVOLVING = {"layer_types": ["conv", "full_attention", "conv", "conv"]}


def _mrope(*section):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}


# What a family needs besides: sizes that must agree, and features that its default config leaves off.
SETTINGS = {
    "bailing_hybrid": {"n_group": 3, "topk_group": 2, "num_experts": 12, "head_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _mrope(4, 2, 2)}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "doge": {"keep_window_size": WINDOW},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 0.5},  # which divides its scales
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio": {"downsample_hidden_size": 8},
    "dots3_note_text": {"head_dim": 24, "sliding_window": WINDOW, **_LATENT_WINDOW},
    "emu3": {"vocabulary_map": {"<image>": 270, "<|extra_200|>": 271}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "codebook_size": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARING,
    "gemma4_text": _SHARING,
    "glm4v_moe_text": {"rope_parameters": _mrope(2, 1, 1)},
    "glm4v_text": {"rope_parameters": _mrope(4, 2, 2)},
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0, "index_n_heads": 32},
    "glm5_next_vision": {"projection_intermediate_size": 64, "out_hidden_size": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "inkling2_loop_text": _INKLING | {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling2_text": _INKLING,
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "llama4_text": {"floor_scale": 8, "interleave_moe_layer_step": 2},
    "longcat_flash": {"num_layers": 2, "moe_topk": 3, "zero_expert_num": 4},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
        "index_block_size": 3,
        "index_topk_blocks": 3,
    },
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "nemotron_h": {"moe_latent_size": 32},
    "qwen2_5_vl_text": {"rope_parameters": _mrope(4, 2, 2)},
    "qwen4_exp_text": _INDEXED | _NGRAMS,
    "qwen4_moe_text": _INDEXED | _NGRAMS,
    "qwen4_text": _INDEXED,
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 64},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlm": {"causal": True},
    "xlstm": {"qk_dim_factor": 1.0},
    "youtu": {"pad_token_id": None},  # stock zeroes that token's row after loading it
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family):
    return _shrunk(transformers.CONFIG_MAPPING[family]())


def _shrunk(default):
    fields = {field.name for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in fields}
    settings = {name: size for name, size in _SMALL.items() if name in fields and _is_sized(default, name)}
    settings |= {name: token for name, token in _TOKENS.items() if name in fields}
    settings |= {name: _shrunk(part) for name in default.sub_configs if (part := values.get(name))}
    if "kv_lora_rank" in fields:
        settings |= {"head_dim": settings["qk_rope_head_dim"]} if "head_dim" in fields else {}
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if (values.get("n_group") or 0) > 1:
        settings |= {"n_group": 3, "topk_group": 2}
    if patterns := {name: values[name] for name in _PER_LAYER if values.get(name)}:
        chosen = _of_each_kind(list(zip(*patterns.values(), strict=True)))
        settings |= dict(zip(patterns, map(list, zip(*chosen, strict=True)), strict=True))
        settings |= {name: len(chosen) for name in settings.keys() & {"num_hidden_layers"}}
    return type(default)(**settings | copy.deepcopy(SETTINGS.get(default.model_type, {})))


def _is_sized(default, name):
    """Whether to set this. A window that is off by default is turned on only by SETTINGS."""
    return name != "sliding_window" or vars(default).get(name) is not None


def _of_each_kind(layers):
    """A few layers, among which is every kind, in the order of their first appearance."""
    kinds = list(dict.fromkeys(layers))
    return [kinds[index % len(kinds)] for index in range(max(LAYERS, len(kinds)))]
