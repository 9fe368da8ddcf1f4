"""The shapes of well-known models, and sparse checkpoints of them. GGUF files have llama.cpp's Q4_K_M mix of types."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from potluck.checkpoint.gguf.header import read_header
from potluck.checkpoint.gguf.model import open_here
from potluck.checkpoint.tensors import StoredTensor
from potluck.checkpoint.writer import create_model
from potluck.formats import BF16, F32, Q4_K, Q6_K, Format
from potluck.units import round_up

EPSILON, ROPE_BASE = 1e-5, 5e5
_ALIGNMENT = 32
_NUL = "\u0100"  # the zero byte, as a byte-level vocabulary spells it


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    inner: int  # of the MLP, or of one expert
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0


LLAMA_8B = Shape("8B", 32, 4096, 14336, 32, 8, 128, 128256)
QWEN_30B = Shape("30B-A3B", 48, 2048, 768, 32, 4, 128, 151936, experts=128, top_k=8)
LLAMA_70B = Shape("70B", 80, 8192, 28672, 64, 8, 128, 128256)
QWEN_235B = Shape("235B-A22B", 94, 4096, 1536, 64, 4, 128, 151936, experts=128, top_k=8)
SMALL_LLAMA = Shape("small", 2, 256, 512, 4, 2, 64, 512)
SMALL_QWEN = Shape("small-mixture", 2, 256, 256, 4, 2, 64, 512, experts=16, top_k=4)


def lay_out_gguf(path: Path, shape: Shape, parts: int = 1) -> list[StoredTensor]:
    """Write the header of a sparse file, whose tensors read as zeros. Each byte of a text is a token."""
    tensors = _tensors(shape)
    each = math.ceil(len(tensors) / parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "llama", split_max_tensors=each)
    _describe(writer, shape)
    for name, (dimensions, format) in tensors.items():
        kind = gguf.GGMLQuantizationType["F32" if format == F32 else format.name.upper()]
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), format.size_bytes(math.prod(dimensions)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    paths = writer.format_shard_names(path)
    for part, own in zip(paths, writer.tensors, strict=True):
        sizes = [part.stat().st_size, *(tensor.nbytes for tensor in own.values())]
        os.truncate(part, sum(round_up(size, _ALIGNMENT) for size in sizes))
    return [tensor for part in paths for tensor in stored_tensors(part)]


def lay_out_folder(folder: Path, shape: Shape, shard_bytes: int | None = None) -> list[StoredTensor]:
    """The same for a transformers folder, in bf16."""
    config = config_of(shape)
    config.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary_of(shape))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    specs = {saved: (size, BF16) for name, one in state.items() for saved, size in _as_saved(name, tuple(one.shape))}
    tensors = list(create_model(folder, specs, shard_bytes).values())
    for tensor in {one.path: one for one in sorted(tensors, key=lambda one: one.offset)}.values():
        os.truncate(tensor.path, tensor.offset + tensor.size_bytes)
    return tensors


def _as_saved(name: str, size: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """Each expert's matrices are tensors of their own."""
    if len(size) < 3:
        return [(name, size)]
    module, _, fused = name.rpartition(".")
    matrices = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
    own = (size[1] // len(matrices), size[2])
    return [(f"{module}.{expert}.{matrix}.weight", own) for expert in range(size[0]) for matrix in matrices]


def config_of(shape: Shape) -> transformers.PreTrainedConfig:
    settings = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "max_position_embeddings": 8192,
        "rms_norm_eps": EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
        "bos_token_id": None,
        "eos_token_id": 256,
        "dtype": "bfloat16",
    }
    if not shape.experts:
        return transformers.LlamaConfig(**settings)
    mixture = {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k, "moe_intermediate_size": shape.inner}
    return transformers.Qwen3MoeConfig(**settings, **mixture, norm_topk_prob=True)


def stored_tensors(path: Path) -> list[StoredTensor]:
    return list(read_header(path, *open_here(path)).tensors)


def token_bytes(tensors: list[StoredTensor], shape: Shape) -> int:
    """The bytes of weights that one token reads: no embedding, and only its own experts."""
    experts_bytes = sum(one.size_bytes for one in tensors if "_exps" in one.name)
    shared_bytes = sum(one.size_bytes for one in tensors if "emb" not in one.name) - experts_bytes
    return shared_bytes + experts_bytes * shape.top_k // max(1, shape.experts)


def vocabulary_of(shape: Shape) -> list[str]:
    """The 256 bytes, an end token, and others that no text is cut into."""
    others = [f"[{index}]" for index in range(258, shape.vocabulary)]
    return [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>", 2 * _NUL, *others]


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_name(shape.name)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(ROPE_BASE)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_feed_forward_length(shape.inner)
        writer.add_expert_used_count(shape.top_k)
    tokens = vocabulary_of(shape)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{_NUL} {_NUL}"])  # llama.cpp needs at least one
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token == "<|end|>" else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_eos_token_id(tokens.index("<|end|>"))


def _tensors(shape: Shape) -> dict[str, tuple[tuple[int, ...], Format]]:
    width, inner = shape.width, shape.inner
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    tensors = {"token_embd": ((shape.vocabulary, width), Q4_K)}
    for layer in range(shape.layers):
        better = Q6_K if _gets_more_bits(layer, shape.layers) else Q4_K
        own = {
            "attn_norm": ((width,), F32),
            "attn_q": ((queries, width), Q4_K),
            "attn_k": ((keys, width), Q4_K),
            "attn_v": ((keys, width), better),
            "attn_output": ((width, queries), Q4_K),
            "ffn_norm": ((width,), F32),
        }
        mlp = {
            "ffn_gate": ((inner, width), Q4_K),
            "ffn_up": ((inner, width), Q4_K),
            "ffn_down": ((width, inner), better),
        }
        if shape.experts:
            own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((shape.head_size,), F32))
            own["ffn_gate_inp"] = ((shape.experts, width), F32)
            mlp = {f"{name}_exps": ((shape.experts, *sizes), format) for name, (sizes, format) in mlp.items()}
        tensors |= {f"blk.{layer}.{name}": one for name, one in (own | mlp).items()}
    tensors |= {"output_norm": ((width,), F32), "output": ((shape.vocabulary, width), Q6_K)}
    return {f"{name}.weight": one for name, one in tensors.items()}


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first eighth of the layers, the last eighth, and every third one between."""
    eighth = layers // 8
    return layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
