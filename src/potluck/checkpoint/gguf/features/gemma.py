"""What only the Gemmas have."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from potluck.checkpoint.gguf.features.attention import FULL, KV_HEADS, SLIDING
from potluck.checkpoint.gguf.features.mixtures import EXPERT_WIDTH
from potluck.checkpoint.gguf.features.rope import as_proportional
from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Settings, require

_SHARED = "attention.shared_kv_layers"


@dataclass(frozen=True)
class QueryScale(Feature):
    layers_of_27b: int  # the one size that scales its queries by another width

    def read(self, file: Settings, config: Config) -> Config:
        if file.is_saved:
            file.get("attention.scale")  # which llama.cpp works out as here, and never reads
        width = config["hidden_size"] // config["num_attention_heads"]
        return {"query_pre_attn_scalar": width if file.layers == self.layers_of_27b else config["head_dim"]}


class SoftCaps(Feature):
    """By their names, which are the same in both, with llama.cpp's defaults. Zero is none."""

    def __init__(self, **usual: float) -> None:
        self._usual = usual

    def read(self, file: Settings, config: Config) -> Config:
        return {name: file.get(name, usual) or None for name, usual in self._usual.items()}

    def write(self, config: Config) -> Fields:
        return {name: float(config[name] or 0) for name in self._usual}


class LayerInputs(Feature):
    """An embedding for each layer, and last layers that use earlier layers' keys and values."""

    def read(self, file: Settings, config: Config) -> Config:
        return {
            "hidden_size_per_layer_input": file["embedding_length_per_layer_input"],
            "vocab_size_per_layer_input": config["vocab_size"],
            "num_kv_shared_layers": int(file.get(_SHARED, 0)),
        }

    def write(self, config: Config) -> Fields:
        shared = config["num_kv_shared_layers"]
        lenders = config["layer_types"][:-shared][-2:]
        require(not shared or lenders == [SLIDING, FULL], "keys and values that are shared from other layers")
        return {"embedding_length_per_layer_input": config["hidden_size_per_layer_input"] or 0, _SHARED: shared}


class AltUp(Feature):
    """Gemma 3n. llama.cpp has the published models' settings built in, so only those can be written."""

    def read(self, file: Settings, config: Config) -> Config:
        file.expect("altup.num_inputs", 4)
        file.expect("altup.active_idx", 0)
        return {
            "intermediate_size": file.each("feed_forward_length"),
            "laurel_rank": file.tensors["blk.0.laurel_l.weight"].shape[0],
            "activation_sparsity_pattern": [
                round(NormalDist().cdf(deviations), 6) for deviations in file.each("activation_sparsity_scale")
            ],
        }

    def write(self, config: Config) -> Fields:
        layers, sparsity = config["num_hidden_layers"], list(config["activation_sparsity_pattern"])
        built_in = {
            "activation_sparsity_pattern": [0.95 if layer < 10 else 0 for layer in range(layers)],
            "num_kv_shared_layers": max(0, layers - 20),
            "hidden_size_per_layer_input": 256,
            "laurel_rank": 64,
            "final_logit_softcapping": 30,
            "intermediate_size": [config["intermediate_size"][0]] * layers,
        }
        for name, value in built_in.items():
            require(config[name] == value, f"another {name} than the published Gemma 3n")
        return {
            "altup.num_inputs": config["altup_num_inputs"],
            "altup.active_idx": config["altup_active_idx"],
            "activation_sparsity_scale": [NormalDist().inv_cdf(share) if share else -math.inf for share in sparsity],
        }


class TwoHeadSizes(Feature):
    """Gemma 4's layers without a window have larger heads, and may have fewer, whose keys are their values too."""

    def read(self, file: Settings, config: Config) -> Config:
        size, kinds = file["attention.key_length_swa"], config["layer_types"]
        file.expect("attention.value_length_swa", size)
        file.expect("rope.dimension_count_swa", size)
        require(kinds[-1] == FULL, "a window in its last layer")
        heads = dict(zip(kinds, file.each(KV_HEADS), strict=True))
        widths, rope = file.each("feed_forward_length"), config["rope_parameters"]
        return {
            "head_dim": size,
            "global_head_dim": config["head_dim"],
            "num_key_value_heads": heads.get(SLIDING, heads[FULL]),
            "num_global_key_value_heads": heads[FULL],
            "attention_k_eq_v": self._keys_are_values(file, kinds.index(FULL)),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] == 2 * widths[0],
            "rope_parameters": rope | {FULL: as_proportional(rope[FULL])},
        }

    def write(self, config: Config) -> Fields:
        kinds, size = config["layer_types"], config["head_dim"]
        stated = {"head_dim": config.get("global_head_dim") or size}
        if config["attention_k_eq_v"] and config.get("num_global_key_value_heads"):
            stated["num_key_value_heads"] = config["num_global_key_value_heads"]
        last = {int(layer): own for layer, own in (config.get("per_layer_config") or {}).items()}.get(len(kinds) - 1)
        full = config | (last or stated)
        first_wide = len(kinds) - config["num_kv_shared_layers"] if config["use_double_wide_mlp"] else len(kinds)
        width = config["intermediate_size"]
        sized = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **dict.fromkeys(sized, full["head_dim"]),
            **{f"{key}_swa": size for key in sized},
            KV_HEADS: [(full if kind == FULL else config)["num_key_value_heads"] for kind in kinds],
            "feed_forward_length": [width if layer < first_wide else 2 * width for layer in range(len(kinds))],
        }

    @staticmethod
    def _keys_are_values(file: Settings, layer: int) -> bool:
        return not file.tensors.keys() & {f"blk.{layer}.attn_v.weight", f"blk.{layer}.attn_qkv.weight"}


class ExpertsBeside(Feature):
    """Gemma 4 may have experts beside each feed-forward network."""

    def read(self, file: Settings, config: Config) -> Config:
        found = {
            "num_experts": file.get("expert_count") or None,
            "top_k_experts": file.common("expert_used_count", 0) or None,
            "moe_intermediate_size": file.common(EXPERT_WIDTH, 0) or None,
        }
        return found | {"enable_moe_block": bool(file.find("ffn_gate_inp.weight"))}

    def write(self, config: Config) -> Fields:
        if not config["enable_moe_block"]:
            return {}
        return {
            "expert_count": config["num_experts"],
            "expert_used_count": config["top_k_experts"],
            EXPERT_WIDTH: config["moe_intermediate_size"],
        }
