"""Tiny checkpoints with random weights, written and read back by stock transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 272
WINDOW = 6
LONGROPE_SWITCH = 16
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}  # past 10, text order is wrong
_LINEAR = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
_MINISTRAL = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
_LONGROPE = {"short_factor": [1.0 + 0.1 * n for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}

# name: (model_type, settings, the dtype to save in)
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}, torch.bfloat16),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}}, torch.float16),
    "mistral": ("mistral", {"sliding_window": WINDOW}, torch.bfloat16),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL}, torch.bfloat16),
    "qwen2": ("qwen2", {"use_sliding_window": True, **_SLIDING}, torch.float32),
    "qwen3": ("qwen3", {"head_dim": 32}, torch.bfloat16),
    "qwen3_moe": ("qwen3_moe", _EXPERTS, torch.bfloat16),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}, torch.bfloat16),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 16,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 9,
            **_SLIDING,
        },
        torch.bfloat16,
    ),
    "gemma3": ("gemma3_text", {"head_dim": 16, "query_pre_attn_scalar": 9, **_SLIDING}, torch.bfloat16),
    "phi3": ("phi3", {"sliding_window": WINDOW}, torch.bfloat16),
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": LONGROPE_SWITCH,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **_LONGROPE},
        },
        torch.bfloat16,
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 4}, torch.float32),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 4}, torch.float16),
    "olmo2": ("olmo2", {}, torch.bfloat16),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **_SLIDING},
        torch.bfloat16,
    ),
    "qwen3_next": ("qwen3_next", {"shared_expert_intermediate_size": 32, **_EXPERTS, **_LINEAR}, torch.bfloat16),
    "qwen3_5": ("qwen3_5_text", _LINEAR, torch.bfloat16),
}


def write_checkpoint(folder, model_type, settings, dtype, **saving):
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, **saving)
    write_tokenizer(folder)
    return folder


@torch.no_grad()
def randomise(model):
    """The stock initialisation is so small, and its biases so zero, that wrong attention would hardly show."""
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.12)
        else:
            weight += 0.2 * torch.randn_like(weight)
    return model


def write_tokenizer(folder):
    """One token for each byte, then special ones."""
    alphabet = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|end|>"
    )
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def load_stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def stock_logits(stock, tokens):
    return stock(torch.tensor([tokens]), use_cache=False).logits[0]


def stock_greedy(stock, tokens, count):
    """`count` tokens from transformers' own loop, which here goes on past end tokens."""
    ids = torch.tensor([tokens])
    stock.generation_config.eos_token_id = None
    out = stock.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return out[0, len(tokens) :].tolist()


def random_tokens(count, seed):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
