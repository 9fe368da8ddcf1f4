"""What only the Granites have."""

from potluck.checkpoint.gguf.features.mixtures import SHARED_WIDTH
from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Settings, require

ROTATES = "rope.scaling.finetuned"  # Granite's use of the key
_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class Multipliers(Feature):
    """Zero is none."""

    def read(self, file: Settings, config: Config) -> Config:
        usual = {"attention_multiplier": config["head_dim"] ** -0.5}
        return {name: file.get(key) or usual.get(name, 1.0) for name, key in _MULTIPLIERS.items()}

    def write(self, config: Config) -> Fields:
        return {key: float(config[name]) for name, key in _MULTIPLIERS.items()}


class Granite4(Feature):
    """It may have no positions. Without experts, its shared expert is a plain feed-forward network."""

    def read(self, file: Settings, config: Config) -> Config:
        count, shared = file.get("expert_count", 0), file.get(SHARED_WIDTH)
        # transformers normalises all of a Mamba layer's groups together, and llama.cpp each by itself.
        file.expect("ssm.group_count", 1)
        file.expect("ssm.inner_size", 2 * config["hidden_size"])
        return {
            "position_embedding_type": "rope" if file.get(ROTATES, True) else "nope",
            "num_local_experts": count,
            "num_experts_per_tok": file.get("expert_used_count", 0),
            "shared_intermediate_size": shared if count else config["intermediate_size"],
            "layer_types": ["attention"] * file.layers,
            "mamba_n_heads": 1,
        }

    def write(self, config: Config) -> Fields:
        require(config["mamba_expand"] == 2, "another mamba_expand than 2")
        fields = {ROTATES: config["position_embedding_type"] == "rope"}
        if not config["num_local_experts"]:
            return fields | {"feed_forward_length": config["shared_intermediate_size"]}
        return fields | {
            "expert_count": config["num_local_experts"],
            "expert_used_count": config["num_experts_per_tok"],
            SHARED_WIDTH: config["shared_intermediate_size"],
        }
