"""A transformers config from a GGUF header, and back. A key that is left out takes llama.cpp's default."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from potluck.checkpoint.gguf.families import FAMILIES, Family
from potluck.checkpoint.gguf.features.attention import Sizes
from potluck.checkpoint.gguf.header import Items
from potluck.checkpoint.gguf.settings import Config, ReadValues, Settings, Tensors, require

# Keys that change no logit, or repeat what the shapes of tensors say.
_HARMLESS = {
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "use_parallel_residual",  # early Qwen files have it, and llama.cpp reads it for none of these families
    "rope.scaling.finetuned",
    "attention.value_length",
    "attention.layer_norm_epsilon",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    *(f"ssm.{size}" for size in ("conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank")),
}
_OF_OTHER_MEDIA = ("vision.*", "audio.*", "mm.*", "*_token_id")
# Keys that converters write for any family, with the values at which they do nothing.
_NEUTRAL = {
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
}
# llama.cpp's settings that do not start as zero.
_INITIAL = {
    "activation.situ_beta": 1,
    "attention.causal": True,
    "attention.indexer.kpool_select_tail": True,
    "attention.rope_pattern": 1,
    "attn_logit_softcapping": 50,
    "decoder_start_token_id": -1,
    "deepstack_mapping": -1,
    "expert_group_scale": 0.05,
    "final_logit_softcapping": 30,
    "kda.gate_lower_bound": -math.inf,
    "rope.freq_base_swa": 10_000,
    "rope.section_order": "tyxz",
    "router_logit_softcapping": 30,
    "token_shift_count": 2,
}
_OTHER_ARITHMETIC = ("prism.", "xielu.")  # the starts of keys outside the architecture's that llama.cpp computes with


def config_of(fields: Mapping[str, Any], tensors: Tensors, values: ReadValues) -> tuple[Family, Config]:
    """A missing key raises KeyError. One that is unknown, or has a value that is not followed, NotImplementedError."""
    trial = Settings(fields, tensors, values)
    family = next(one for one in FAMILIES if one.architecture == trial.architecture and one.reads(trial))
    file = Settings(fields, tensors, values)
    config = {"model_type": family.model_type, "dtype": "bfloat16"} | Sizes().read(file, {})
    config |= {f"{name}_token_id": fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
    config["pad_token_id"] = None
    for feature in family.features:
        config |= feature.read(file, config)
    for key in sorted(file.unread - _HARMLESS):
        is_for_text = not any(fnmatchcase(key, pattern) for pattern in _OF_OTHER_MEDIA)
        is_neutral = file.own[key] in _NEUTRAL.get(key, ()) or _was_never_set(file, key, file.own[key])
        require(is_neutral or not is_for_text, f"the key {file.quote(key)}")
    for key, value in fields.items():
        if key.startswith(_OTHER_ARITHMETIC):
            require(_was_never_set(file, key, value), f"the key {key[:200]}")
    return family, config


def _was_never_set(file: Settings, key: str, value: Any) -> bool:
    """Whether llama.cpp saved the file, and this key has the value that it has for a family which does not use it."""
    if not file.is_saved:
        return False
    if key.endswith("_swa") and value == file.own.get(key.removesuffix("_swa")):
        return True
    value = value.values() if isinstance(value, Items) else value
    values = value if isinstance(value, list) else [value]
    return all((round(one, 6) if isinstance(one, float) else one) == _INITIAL.get(key, 0) for one in values)


def fields_of(config: Config) -> tuple[Family, dict[str, Any]]:
    """The keys for a config. What GGUF has no key for is left out, so check them by reading them back."""
    fitting = [family for family in FAMILIES if config["model_type"] in (family.model_type, *family.also)]
    family = next((family for family in fitting if family.writes(config)), None)
    if family is None:
        raise NotImplementedError("no GGUF architecture that potluck knows")
    own: dict[str, Any] = {}
    for feature in (Sizes(), *family.features):
        own |= feature.write(config)
    fields = {f"{family.architecture}.{key}": value for key, value in own.items()}
    return family, {"general.architecture": family.architecture} | fields


def as_saved(family: Family, config: Config) -> Config:
    """What config.json holds."""
    if not family.wrapper:
        return config
    shared = {name: config[name] for name in ("dtype", "tie_word_embeddings", "eos_token_id")}
    return {"model_type": family.wrapper, "text_config": config, **shared}
