"""Recurrent layers, and which layers they are."""

from dataclasses import dataclass

from potluck.checkpoint.gguf.features.attention import FULL, KV_HEADS
from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Settings, require

LINEAR = "linear_attention"
_ATTENDS = (FULL, "attention", "indexed_attention")


class DeltaNet(Feature):
    """Qwen's gated delta rule."""

    def read(self, file: Settings, config: Config) -> Config:
        period = file.get("full_attention_interval", 4)
        usual = [(layer + 1) % period != 0 for layer in range(file.layers)]
        return {
            "layer_types": [LINEAR if one else FULL for one in file.each("attention.recurrent_layers", usual)],
            "linear_conv_kernel_dim": file["ssm.conv_kernel"],
            "linear_num_key_heads": file["ssm.group_count"],
            "linear_key_head_dim": file["ssm.state_size"],
            "linear_num_value_heads": file["ssm.time_step_rank"],
            "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
        }

    def write(self, config: Config) -> Fields:
        size = config["linear_key_head_dim"]
        require(size == config["linear_value_head_dim"], "linear attention whose keys and values differ in size")
        return {
            "attention.recurrent_layers": [kind == LINEAR for kind in config["layer_types"]],
            "full_attention_interval": [*config["layer_types"], FULL].index(FULL) + 1,
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.state_size": size,
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * size,
        }


@dataclass(frozen=True)
class WithoutHeads(Feature):
    """A layer is recurrent if it has no key and value heads. The fields are the family's names for the two kinds."""

    recurrent: str
    attention: str = FULL
    is_latent: bool = False

    def read(self, file: Settings, config: Config) -> Config:
        return {"layer_types": [self.attention if heads else self.recurrent for heads in file.each(KV_HEADS)]}

    def write(self, config: Config) -> Fields:
        heads = 1 if self.is_latent else config["num_key_value_heads"]
        return {KV_HEADS: [heads if kind in _ATTENDS else 0 for kind in config["layer_types"]]}


@dataclass(frozen=True)
class Mamba(Feature):
    """Mamba-2's heads. The fields are the family's names for its settings."""

    heads: str
    head_size: str
    conv_bias: str

    def read(self, file: Settings, config: Config) -> Config:
        heads = file["ssm.time_step_rank"]
        size = file["ssm.inner_size"] // heads
        return {self.heads: heads, self.head_size: size, self.conv_bias: bool(file.find("ssm_conv1d.bias"))}

    def write(self, config: Config) -> Fields:
        return {"ssm.time_step_rank": config[self.heads], "ssm.inner_size": config[self.heads] * config[self.head_size]}


class OneMixerEach(Feature):
    """Nemotron-H: a layer is attention, a feed-forward network, or with neither of their sizes, Mamba. None rotates."""

    def read(self, file: Settings, config: Config) -> Config:
        for key in ("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned"):
            file.get(key)
        network = "E" if file.get("expert_count") else "-"
        sizes = zip(file.each("feed_forward_length"), file.each(KV_HEADS), strict=True)
        pattern = "".join(network if width else "*" if heads else "M" for width, heads in sizes)
        return {"hybrid_override_pattern": pattern, "layer_norm_epsilon": config["rms_norm_eps"]}

    def write(self, config: Config) -> Fields:
        kinds = config["layer_types"]
        require("moe" not in kinds or "mlp" not in kinds, "both experts and plain feed-forward layers")
        widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
        return {
            "attention.layer_norm_epsilon": float(config["layer_norm_epsilon"]),
            "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
            KV_HEADS: [config["num_key_value_heads"] if kind in _ATTENDS else 0 for kind in kinds],
        }


class KimiDelta(Feature):
    """Kimi's delta attention, which has as many heads as its latent attention. Neither rotates."""

    def read(self, file: Settings, config: Config) -> Config:
        file.get("rope.freq_base")
        return {
            "linear_num_heads": config["num_attention_heads"],
            "linear_head_dim": file["kda.head_dim"],
            "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        }

    def write(self, config: Config) -> Fields:
        return {"kda.head_dim": config["linear_head_dim"], "ssm.conv_kernel": config["linear_conv_kernel_dim"]}
