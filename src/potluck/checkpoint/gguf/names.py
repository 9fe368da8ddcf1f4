"""GGUF's tensors under the names, and in the arrangement, that transformers saves them in."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from potluck.checkpoint.joined import join
from potluck.checkpoint.recipes import Alternating, LessOne, Unpaired, made
from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import F32

OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
INSIDE = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
# whose queries and keys llama.cpp reorders
PAIRED_FAMILIES = ("llama", "mistral", "mixtral", "ministral3", "granite", "granitemoe", "smollm3")
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN = {
    "qwen3": HEAD_NORMS,
    "qwen3_moe": HEAD_NORMS
    | {"ffn_gate_inp": "mlp.gate"}
    | {f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")},
    "mixtral": {"ffn_gate_inp": "block_sparse_moe.gate"}
    | {f"ffn_{part}_exps": f"block_sparse_moe.experts.*.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router",
        "ffn_gate_exps": "block_sparse_moe.experts.gate_up_proj",
        "ffn_down_exps": "block_sparse_moe.experts.down_proj",
    },
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | HEAD_NORMS,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gpt_oss": {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_exps": "mlp.experts.gate_up_proj",
        "ffn_down_exps": "mlp.experts.down_proj",
    },
}
_NAME = re.compile(r"(?:blk\.([0-9]{1,6})\.)?(\w+)\.(weight|bias)")
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_BIASED: dict[str, tuple[str, ...]] = {
    "llama": (*_ATTENTION, "ffn_gate", "ffn_up", "ffn_down"),
    "qwen2": _ATTENTION[:3],
    "qwen3": _ATTENTION,
    "gpt_oss": (*INSIDE, *_OWN["gpt_oss"]),
}


def renamed(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Tensors by transformers' names. An unknown one raises LookupError, as dropping it would change the answers."""
    family, found = config["model_type"], dict[str, StoredTensor]()
    inside = INSIDE | _OWN.get(family, {})
    for name, tensor in tensors.items():
        if name.startswith("rope_f") or (family in ("gpt_oss", "granitemoe") and ".ffn_up_exps." in name):
            continue
        layer, part, kind = match.groups() if (match := _NAME.fullmatch(name)) else ("", "", "")
        known = part in (inside if layer else OUTSIDE) and int(layer or 0) < config["num_hidden_layers"]
        if not known or (kind == "bias" and part not in _BIASED.get(family, ())):
            raise LookupError(name)
        stem = f"model.layers.{layer}.{inside[part]}" if layer else OUTSIDE[part]
        if "*" in stem:
            found |= {f"{stem.replace('*', str(n))}.{kind}": tensor.item(n) for n in range(config["num_local_experts"])}
        elif part.endswith("_exps") and family == "granitemoe":
            halves = [tensor, tensors[name.replace("gate", "up")]] if "gate" in part else [tensor]
            experts, rows, columns = tensor.shape
            pieces = (half.item(expert) for expert in range(experts) for half in halves)
            found[stem] = join((experts, rows * len(halves), columns), pieces)
        elif part.endswith("_exps"):
            tensor = _alternating(tensor, tensors[name.replace("gate", "up")]) if "gate" in part else tensor
            found[f"{stem}_bias" if kind == "bias" else stem] = replace(tensor, transposed=kind == "weight")
        elif part in ("attn_q", "attn_k") and family in PAIRED_FAMILIES and not tensor.shape[0] % config["head_dim"]:
            found[f"{stem}.{kind}"] = made(tensor, Unpaired(tensor, config["head_dim"]))
        elif part.endswith("norm") and family.startswith("gemma") and not tensor.format.quantised:
            found[f"{stem}.{kind}"] = made(tensor, LessOne(tensor), format=F32)
        else:
            found[stem if part == "attn_sinks" else f"{stem}.{kind}"] = tensor
    return found


def _alternating(gate: StoredTensor, up: StoredTensor) -> StoredTensor:
    if (gate.shape, gate.format) != (up.shape, up.format):
        raise LookupError(f"{up.name} in another shape or type than {gate.name}")
    experts, rows, *columns = gate.shape
    even, odd = (replace(one, shape=(experts * rows, *columns)) for one in (gate, up))
    return made(gate, Alternating(even, odd), shape=(experts, 2 * rows, *columns))
