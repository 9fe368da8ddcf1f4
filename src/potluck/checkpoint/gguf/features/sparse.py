"""Attention that looks at some tokens only, which an indexer chooses."""

from potluck.checkpoint.gguf.features.attention import FULL, WINDOW
from potluck.checkpoint.gguf.features.mixtures import DENSE_LAYERS
from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Key, Keys, Settings, require

INDEXED, TYPES, RATIOS = "indexed_attention", "attention.indexer.types", "attention.compress_ratios"
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class SharedIndexers(Feature):
    """Layers of GLM-5.2 may reuse an earlier layer's choice of tokens. Its first files say so only by their context."""

    def read(self, file: Settings, config: Config) -> Config:
        shares = file.architecture == "glm-dsa" and file["context_length"] >= 2**20
        usual = [not shares or layer < 2 or layer % 4 == 2 for layer in range(file.layers)]
        return {"indexer_types": ["full" if own else "shared" for own in file.each(TYPES, usual)]}

    def write(self, config: Config) -> Fields:
        return {TYPES: [kind == "full" for kind in config["indexer_types"]]}


class IndexedLayers(Feature):
    """MiniMax-M3. Unless the file says otherwise, the layers with experts have an indexer."""

    def read(self, file: Settings, config: Config) -> Config:
        usual = [layer >= file.get(DENSE_LAYERS.name, 0) for layer in range(file.layers)]
        return {
            "layer_types": [INDEXED if own else FULL for own in file.each(TYPES, usual)],
            "rotary_dim": file.get("rope.dimension_count", config["head_dim"]),
        }

    def write(self, config: Config) -> Fields:
        return {TYPES: [kind != FULL for kind in config["layer_types"]]}


class Compressed(Feature):
    """DeepSeek V4. Every layer has a window. Some also attend to summaries, which alone are rotated with YaRN."""

    def read(self, file: Settings, config: Config) -> Config:
        rope, ratios = config["rope_parameters"], file.each(RATIOS)
        require(set(ratios) <= set(_RATIOS.values()), file.quote(RATIOS))
        require("attention_factor" not in rope, file.quote("rope.scaling.attn_factor"))
        file.expect("embedding_length_out", config["hidden_size"] * file["hyper_connection.count"])
        return {
            "rope_theta": rope["rope_theta"],
            "partial_rotary_factor": rope["partial_rotary_factor"],
            "compress_rope_theta": file["attention.compress_rope_freq_base"],
            "compress_ratios": ratios,
            "sliding_window": file[WINDOW],
            "num_hash_layers": file["hash_layer_count"],
        }

    def write(self, config: Config) -> Fields:
        ropes = config["rope_parameters"]
        return {
            "rope.freq_base": float(ropes["main"]["rope_theta"]),
            "rope.scaling.attn_factor": 1.0,
            "attention.compress_rope_freq_base": float(ropes["compress"]["rope_theta"]),
            RATIOS: [_RATIOS[kind] for kind in config["layer_types"]],
            WINDOW: config["sliding_window"],
            "hash_layer_count": config["mlp_layer_types"].count("hash_moe"),
        }


class Streams(Keys):
    """Several residual streams, which come with these kinds of attention."""

    def __init__(self) -> None:
        super().__init__(
            hc_mult="hyper_connection.count",
            hc_sinkhorn_iters="hyper_connection.sinkhorn_iterations",
            hc_eps=Key("hyper_connection.epsilon", float),
        )

    def write(self, config: Config) -> Fields:
        require(config["hc_mult"] == 4, "another number of residual streams than 4")
        return super().write(config)
