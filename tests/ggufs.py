"""GGUF files of the tiny checkpoints, written with the gguf package by llama.cpp's conventions."""

import json
import math
import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from blocks import kind_of, random_weights
from families import TEMPLATE

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "qwen3_moe": "qwen3moe"}
_ARCHITECTURES |= {"gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}


def write_gguf(folder, path, format_of=lambda name: None, change=lambda writer: None, **splitting):
    """Matrices for which `format_of` gives a format have random blocks. Return the path of the first file."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    _describe(writer, config, head)
    _spell(writer, folder, config)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for seed, (name, values) in enumerate(_tensors(folder, config, head).items()):
        name = names.get_name(name, (".weight", ".bias")) or name
        if values.dim() > 1 and name.endswith("weight") and (format := format_of(name)):
            data, _ = random_weights(format, values[..., 0].numel(), values.shape[-1], seed, 0.06)
            writer.add_tensor(name, data.view(*values.shape[:-1], -1).numpy(), raw_dtype=kind_of(format))
        else:
            writer.add_tensor(name, values.contiguous().numpy())
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _describe(writer, config, head):
    writer.add_name("tiny")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if experts := getattr(config, "num_local_experts", None):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original := rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(math.log(config.max_position_embeddings, original) ** 0.5)
    if config.model_type == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


def _spell(writer, folder, config):
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    padding = [f"[PAD{index}]" for index in range(258, config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*vocabulary, "<|start|>", "<|end|>", *padding])
    writer.add_token_types([1] * 256 + [3] * 2 + [5] * len(padding))
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.add_chat_template(TEMPLATE)


def _tensors(folder, config, head):
    stored, tensors = load_file(folder / "model.safetensors"), {}
    for name, values in ((name, values.float()) for name, values in stored.items()):
        if re.search(r"experts\.[0-9]", name):
            own = [stored[re.sub(r"(?<=experts\.)[0-9]+", str(n), name)] for n in range(config.num_local_experts)]
            name = re.sub(r"experts\.[0-9]+", "experts", name)
            tensors[re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)] = torch.stack(own).float()
        elif ".experts." in name:
            stem, kind = name.removesuffix("_bias"), "bias" if name.endswith("bias") else "weight"
            values = values if kind == "bias" else values.transpose(1, 2)
            halves = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in name else {"down": values}
            tensors |= {f"{stem.rpartition('.')[0]}.{part}_proj.{kind}": own for part, own in halves.items()}
        elif re.search("[qk]_proj", name) and config.model_type in ("llama", "mistral", "mixtral", "ministral3"):
            tensors[name] = values.view(-1, 2, head // 2, values.shape[1]).transpose(1, 2).reshape(values.shape)
        else:
            more = "norm" in name and config.model_type.startswith("gemma")
            tensors[name + ".weight" * name.endswith("sinks")] = values + more
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
        tensors["rope_freqs.weight"] = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head) / scaled
    if rope.get("rope_type") == "longrope":
        tensors |= {f"rope_factors_{one}.weight": torch.tensor(rope[f"{one}_factor"]) for one in ("short", "long")}
    return tensors


# What GGUF has no place for is as in the published models.
AS_PUBLISHED = {
    "llama": {},
    "llama3": {},
    "mistral": {"sliding_window": None},
    "ministral3": {},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": None, "sliding_window": None},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {
        "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {},
    "longrope": {},
    "gpt_oss": {},
}  # fmt: skip
