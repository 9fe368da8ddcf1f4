"""A model's keys and tensors in GGUF. They are read back, so that a setting which GGUF would lose is refused."""

import dataclasses
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import transformers

from potluck.checkpoint.gguf.arrangements import Shape
from potluck.checkpoint.gguf.config import as_saved, config_of, fields_of
from potluck.checkpoint.gguf.features.attention import SLIDING
from potluck.checkpoint.gguf.features.qwen4 import HASHES
from potluck.checkpoint.gguf.features.rope import divisors_of
from potluck.checkpoint.gguf.names import Place, places_of
from potluck.checkpoint.gguf.settings import Config, require
from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import F32
from potluck.model.meta_model import MetaModel
from potluck.training.latents import split_shapes

HEAD = "lm_head.weight"

_NO_EFFECT = """
    *dropout *_pdrop initializer_range *_token_id use_cache pretraining_tp *_loss_coef *_jitter_noise *nextn* *mtp*
    output_router_logits chunk_size mamba_chunk_size use_mamba_kernels *_cache_dtype num_logits_to_keep *_overlap
    rescale_prenorm_residual time_step_min time_step_max time_step_floor use_bidirectional_attention split_ngram_parts
"""  # on the logits of text
_CHECKED_BY_EFFECT = """
    rope_parameters *max_position_embeddings model_max_length tie_word_embeddings *_bias *head_dim *intermediate_size
    block_* full_attn_idxs use_sliding_window max_window_layers no_rope_layer_interval position_embedding_type
    vocab_size_per_layer_input first_k_dense_replace rope_theta rotary_dim seed *ngram_vocab*
"""  # on shapes, rotations and other settings
_OF_EXPERTS = ("*expert*", "moe_*", "n_group", "*topk*", "routed_*")


class GgufPlan:
    """NotImplementedError says what the model has that GGUF cannot hold."""

    def __init__(self, meta: MetaModel) -> None:
        self._meta = meta
        self.config = _as_data(meta)
        self.family, self.fields = fields_of(self.config)
        self.parameters = split_shapes(_shapes(meta), meta.config)  # or llama.cpp caches every head's keys
        frequencies = [values for name, values in _frequencies(meta).items() if "sliding" not in name]
        self.divisors = divisors_of(self.config, frequencies[0] if frequencies else [])
        self._check()

    def places(self, untied: bool) -> dict[str, Place]:
        is_tied = HEAD in self._meta.model.all_tied_weights_keys and not untied
        require(is_tied or self.family.head is not False, "a head that is not tied to its embedding")
        omitted = {HEAD} if is_tied and not self.family.head else set()
        parameters = {name: shape for name, shape in self.parameters.items() if name not in omitted}
        places = places_of(self.family, self.config, parameters)
        for name in parameters.keys() - places.keys():
            raise NotImplementedError(f"the weight {name}")
        return places

    def shapes(self, places: Mapping[str, Place]) -> dict[str, Shape]:
        """Those of all the file's tensors."""
        shapes = _tensors(places)
        if self.family.architecture == "gemma3n":  # llama.cpp wants these even where it shares keys and values
            for layer in range(self.config["num_hidden_layers"]):
                for part in ("attn_k", "attn_v", "attn_k_norm"):
                    shapes.setdefault(f"blk.{layer}.{part}.weight", shapes[f"blk.0.{part}.weight"])
        return shapes | {name: (len(values),) for name, values in self.divisors.items()}

    def _check(self) -> None:
        shapes = self.shapes(self.places(untied=False))
        tensors = {name: StoredTensor(name, shape, F32, Path(), 0) for name, shape in shapes.items()}
        family, settings = config_of(self.fields, tensors, lambda tensor: self.divisors[tensor.name])
        back = MetaModel(transformers.AutoConfig.for_model(**as_saved(family, settings)))
        read_back = _as_data(back)
        for name in self._compared(back.config):
            require(_same(self.config[name], read_back[name]), f"{name} = {self.config[name]}")
        require(_same(_rotations(self._meta), _rotations(back)), "rope settings that llama.cpp would not follow")
        own, read = places_of(self.family, self.config, self.parameters), places_of(family, settings, _shapes(back))
        for name, _ in sorted(_tensors(own).items() ^ _tensors(read).items()):
            raise NotImplementedError(f"another {name} than llama.cpp expects")

    def _compared(self, back: Any) -> list[str]:
        """The settings that the model's family has in common with the one that the file is read as."""
        own, prefix = self._meta.config, self.family.architecture
        names = _fields(own) & _fields(back) - _fields(transformers.PreTrainedConfig)
        skipped = (_NO_EFFECT + _CHECKED_BY_EFFECT).split()
        if not self.fields.get(f"{prefix}.expert_count"):
            skipped += _OF_EXPERTS
        if not self.fields.get(f"{prefix}.ssm.inner_size"):
            skipped.append("mamba_*")
        if self.config.get("topk_method") == "greedy":
            skipped += ["n_group", "topk_group"]
        window, slides = self.config.get("sliding_window"), SLIDING in (self.config.get("layer_types") or [SLIDING])
        if not slides:
            skipped.append("sliding_window")
        elif not window or window >= back.max_position_embeddings:
            skipped += ["sliding_window", "layer_types"]
        return [name for name in sorted(names) if not any(fnmatchcase(name, pattern) for pattern in skipped)]


def _fields(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _tensors(places: Mapping[str, Place]) -> dict[str, Shape]:
    return {name: shape for place in places.values() for name, shape in place.shapes.items()}


def _as_data(meta: MetaModel) -> Config:
    config = meta.config.to_dict()
    config |= {alias: config[name] for alias, name in meta.config.attribute_map.items() if name in config}
    for name, buffer in meta.model.named_buffers():
        if (own := name.rpartition(".")[2]) in HASHES:
            config.setdefault(own, buffer.tolist())
    config["num_hidden_layers"] = meta.config.num_hidden_layers
    if config.get("block_auto_adjust_ff_dim"):  # LFM2 works its width out
        config["intermediate_size"] = meta.layers[0].feed_forward.w1.out_features
    if meta.rope_type != "linear":  # GGUF has no place for the length before that scaling
        config["max_position_embeddings"] = meta.context or 4096
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return config


def _shapes(meta: MetaModel) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in meta.model.state_dict().items()}


def _frequencies(meta: MetaModel) -> dict[str, list[float]]:
    buffers = meta.model.named_buffers(remove_duplicate=False)
    return {name: one.tolist() for name, one in buffers if name.endswith("inv_freq") and "original" not in name}


def _rotations(meta: MetaModel) -> list[list[float]]:
    """The frequencies, and the factors that rope settings put on attention."""
    modules = [vars(module) for module in meta.model.modules()]
    factors = {value for module in modules for name, value in module.items() if name.endswith("attention_scaling")}
    scales = {module["scaling"] for module in modules if "scaling" in module}
    return [*(values for _, values in sorted(_frequencies(meta).items())), sorted(factors), sorted(scales)]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-5)
    return one == other
