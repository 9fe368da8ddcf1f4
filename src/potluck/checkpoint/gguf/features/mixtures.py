"""Experts, and how tokens are routed to them."""

from dataclasses import dataclass

from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Key, Keys, Settings, require

SOFTMAX, SIGMOID, SQRT_SOFTPLUS = 1, 2, 4
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
DENSE_LAYERS = Key("leading_dense_block_count", int, 0)


def experts(count: str, used: str = "num_experts_per_tok") -> Feature:
    """The arguments are the family's names for the two."""
    return Keys(**{count: "expert_count", used: "expert_used_count"})


@dataclass(frozen=True)
class ExpertWidth(Feature):
    """Old files leave the key out."""

    name: str = "moe_intermediate_size"

    def read(self, file: Settings, config: Config) -> Config:
        down = file.find("ffn_down_exps.weight")
        return {self.name: file.common(EXPERT_WIDTH, 0) or (down.shape[-1] if down else 0)}

    def write(self, config: Config) -> Fields:
        return {EXPERT_WIDTH: config[self.name]}


@dataclass(frozen=True)
class Gating(Feature):
    """transformers has one function for each family."""

    function: int

    def read(self, file: Settings, config: Config) -> Config:
        file.expect("expert_gating_func", self.function, 0)
        return {}

    def write(self, config: Config) -> Fields:
        return {"expert_gating_func": self.function}


class PlainRouting(Feature):
    """A softmax over the chosen experts, which llama.cpp has built in. Some converters state it all the same."""

    def read(self, file: Settings, config: Config) -> Config:
        file.expect("expert_gating_func", SOFTMAX, 0)
        file.expect("expert_weights_norm", not file.is_saved)  # llama.cpp saves False, which it does not use
        file.expect("norm_top_k_prob", True)  # Ollama's name
        return {}


@dataclass(frozen=True)
class Routing(Feature):
    """DeepSeek's: experts are chosen from the best groups, and their weights are scaled."""

    softmax: bool = False  # as in V2, which cannot normalise the weights

    def read(self, file: Settings, config: Config) -> Config:
        groups = file.get("expert_group_count") or 1
        used = file.get("expert_group_used_count")
        found = {
            "n_group": groups,
            "topk_group": used if groups > 1 else 1,
            "n_shared_experts": file.get("expert_shared_count", 0),
            "routed_scaling_factor": file.get("expert_weights_scale") or 1.0,
            "norm_topk_prob": file.get("expert_weights_norm", False),
        }
        if self.softmax:
            file.expect("expert_weights_norm", False)
            found["topk_method"] = "group_limited_greedy" if groups > 1 else "greedy"
        return found

    def write(self, config: Config) -> Fields:
        grouped = config.get("topk_method") != "greedy" and (config.get("n_group") or 1) > 1
        return {
            "expert_group_count": config["n_group"] if grouped else 1,
            "expert_group_used_count": config["topk_group"] if grouped else 1,
            "expert_shared_count": config["n_shared_experts"],
            "expert_weights_scale": float(config["routed_scaling_factor"]),
            "expert_weights_norm": bool(config["norm_topk_prob"]),
        }


class DenseLayers(Feature):
    """The first layers have no experts. Families say so with a count or with a list."""

    def read(self, file: Settings, config: Config) -> Config:
        count = file.get(DENSE_LAYERS.name, 0)
        kinds = ["dense" if layer < count else "sparse" for layer in range(file.layers)]
        return {"first_k_dense_replace": count, "mlp_layer_types": kinds}

    def write(self, config: Config) -> Fields:
        kinds = config.get("mlp_layer_types")
        return {DENSE_LAYERS.name: kinds.count("dense") if kinds else config["first_k_dense_replace"]}


class SharedWidth(Feature):
    """MiniMax-M3 states the width of its shared experts, and GGUF how many of the others' width they make."""

    def read(self, file: Settings, config: Config) -> Config:
        require(file.get("expert_weights_norm"), "experts whose weights are not normalised")
        return {"shared_intermediate_size": file["expert_shared_count"] * config["intermediate_size"]}

    def write(self, config: Config) -> Fields:
        count = config["shared_intermediate_size"] // config["intermediate_size"]
        return {"expert_shared_count": count, "expert_weights_norm": True}


class Clamp(Feature):
    """A limit on the activations of experts, which transformers has for the shared ones too."""

    def read(self, file: Settings, config: Config) -> Config:
        limit = file.common("swiglu_clamp_exp")
        require(file.common("swiglu_clamp_shexp", limit) == limit, file.quote("swiglu_clamp_shexp"))
        return {"swiglu_limit": limit}

    def write(self, config: Config) -> Fields:
        limits = [float(config["swiglu_limit"])] * config["num_hidden_layers"]
        return {"swiglu_clamp_exp": limits, "swiglu_clamp_shexp": limits}
