"""Random checkpoints that are just large enough for every fast path."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from potluck.formats import Q4_0

_END = "<|end|>"
_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
FAMILIES = {
    "llama": {"head_dim": 64},
    # Rounding may change the last expert that a token chooses. With most of them chosen, that one weighs little.
    "qwen3_moe": {
        "head_dim": 128,
        "num_experts": 8,
        "num_experts_per_tok": 7,
        "moe_intermediate_size": 512,  # so that the smallest --vram cannot hold every expert
        "norm_topk_prob": True,
    },
}


@torch.no_grad()
def write_model(folder: Path, family: str) -> torch.nn.Module:
    """Save it in bf16, and return transformers' own model in float32."""
    config = transformers.AutoConfig.for_model(family, **_SHAPE, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.copy_(1 + _levels(weight, random) / 32)
        else:
            weight.copy_(_levels(weight, random) / _divisor(name))
    model.save_pretrained(folder, state_dict={name: value.bfloat16() for name, value in model.state_dict().items()})
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    _write_tokenizer(folder)
    return model.eval()


def _levels(weight: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """Integers that Q4_0 stores exactly, so that one reference serves with and without --quant."""
    blocks = torch.randint(-7, 8, (weight.numel() // Q4_0.block, Q4_0.block), generator=random)
    places = torch.randint(Q4_0.block, (len(blocks), 1), generator=random)
    return blocks.scatter_(1, places, -8).view_as(weight)


def _divisor(name: str) -> int:
    """A power of two. Matrices keep the size of their inputs, and a router has clear favourites."""
    return 4 if "embed_tokens" in name else 32 if name.endswith("mlp.gate.weight") else 64


def _write_tokenizer(folder: Path) -> None:
    """Each byte is a token."""
    alphabet = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)
