"""The sizes that every model has, and the kinds of attention."""

from dataclasses import dataclass

from potluck.checkpoint.gguf.features.rope import global_rope
from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Settings, require

WINDOW, PATTERN, KV_HEADS = "attention.sliding_window", "attention.sliding_window_pattern", "attention.head_count_kv"
EPSILON = "attention.layer_norm_rms_epsilon"
SLIDING, FULL = "sliding_attention", "full_attention"


class Sizes(Feature):
    """Where layers differ, these are the largest, and another feature must say how the rest are."""

    def read(self, file: Settings, config: Config) -> Config:
        width, heads = file["embedding_length"], file.common("attention.head_count")
        file.expect("attention.causal", True)
        return {
            "vocab_size": file.tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "intermediate_size": max(file.each("feed_forward_length", 0)) or file.common("expert_feed_forward_length"),
            "num_hidden_layers": file.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": max(file.each(KV_HEADS, heads)),
            "head_dim": file.get("attention.key_length") or width // heads,
            "max_position_embeddings": file["context_length"],
            "rms_norm_eps": file.get(EPSILON) or file["attention.layer_norm_epsilon"],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "attention_bias": any(map(file.find, ("attn_q.bias", "attn_qkv.bias"))),
            "mlp_bias": bool(file.find("ffn_up.bias")),
            "sliding_window": None,
        }

    def write(self, config: Config) -> Fields:
        epsilon = next(config[name] for name in ("rms_norm_eps", "norm_eps", "layer_norm_epsilon") if name in config)
        return {
            "context_length": config["max_position_embeddings"],
            "block_count": config["num_hidden_layers"],
            "vocab_size": config["vocab_size"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config.get("intermediate_size") or config["moe_intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            KV_HEADS: config["num_key_value_heads"],
            "attention.key_length": config["head_dim"],
            "attention.value_length": config["head_dim"],
            EPSILON: float(epsilon),
        }


@dataclass(frozen=True)
class NoWindow(Feature):
    """llama.cpp has no window here, so it runs a model with one correctly only as far as the window reaches."""

    followed: bool = False  # whether potluck has the window all the same

    def read(self, file: Settings, config: Config) -> Config:
        if self.followed:
            return {"sliding_window": file.get(WINDOW) or None}
        file.ignore(WINDOW, 0, file["context_length"])
        return {}

    def write(self, config: Config) -> Fields:
        window = config.get("sliding_window") if SLIDING in (config.get("layer_types") or [SLIDING]) else None
        context = config["max_position_embeddings"]
        return {"context_length": min(context, window or context)} | ({WINDOW: window or 0} if self.followed else {})


@dataclass(frozen=True)
class Windows(Feature):
    period: int  # unless the file says otherwise, the last of every so many layers has no window
    usual_window: int = 0
    local_rope: bool = False  # whether layers with a window have frequencies of their own

    def read(self, file: Settings, config: Config) -> Config:
        window, pattern = file.get(WINDOW, self.usual_window), file.get(PATTERN, self.period)
        if not isinstance(pattern, list):
            pattern = [not pattern or (layer + 1) % pattern for layer in range(file.layers)]
        kinds = [SLIDING if slides and window else FULL for slides in pattern[: file.layers]]
        found = {"sliding_window": window or None, "layer_types": kinds}
        if not self.local_rope:
            file.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
            return found
        local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 1e4)}
        return found | {"rope_parameters": {FULL: config["rope_parameters"], SLIDING: local}}

    def write(self, config: Config) -> Fields:
        fields = {WINDOW: config["sliding_window"] or 0, PATTERN: [kind == SLIDING for kind in config["layer_types"]]}
        if self.local_rope and (local := config["rope_parameters"].get(SLIDING)):
            fields["rope.freq_base_swa"] = float(local["rope_theta"])
        return fields


class Sections(Feature):
    """The axes of an image's positions. In text they all count tokens, so they change nothing."""

    def read(self, file: Settings, config: Config) -> Config:
        if not (sections := file.get("rope.dimension_sections")):
            return {}
        return {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections[:3]}}

    def write(self, config: Config) -> Fields:
        return {"rope.dimension_sections": [*global_rope(config).get("mrope_section", (11, 11, 10))[:3], 0]}


class Temperature(Feature):
    """Ministral 3 scales its queries up with their position."""

    def read(self, file: Settings, config: Config) -> Config:
        step = file.get("rope.scaling.original_context_length", file["context_length"])
        added = {"llama_4_scaling_beta": file["attention.temperature_scale"], "original_max_position_embeddings": step}
        return {"rope_parameters": config["rope_parameters"] | added}

    def write(self, config: Config) -> Fields:
        rope = config["rope_parameters"]
        return {
            "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        }


class SomeWithoutRope(Feature):
    """Every fourth layer has no positions."""

    def read(self, file: Settings, config: Config) -> Config:
        rotates = [(layer + 1) % 4 != 0 for layer in range(file.layers)]
        file.expect("attention.rope_pattern", rotates)
        return {"no_rope_layers": list(map(int, rotates))}


class Chunks(Feature):
    """Llama 4. llama.cpp has its sizes built in, and knows the one model without norms by its number of experts."""

    def read(self, file: Settings, config: Config) -> Config:
        file.expect(WINDOW, 8192)
        return {
            "attention_chunk_size": 8192,
            "floor_scale": 8192,
            "attn_scale": 0.1,
            "attn_temperature_tuning": True,
            "use_qk_norm": file["expert_count"] != 128,
        }


class Latent(Feature):
    """DeepSeek's attention. Newer files describe it as one shared head, and split its second projection in two."""

    def read(self, file: Settings, config: Config) -> Config:
        rotated = file["rope.dimension_count"]
        key_size = file.get("attention.key_length_mla") or file["attention.key_length"]
        return {
            "q_lora_rank": file.get("attention.q_lora_rank") or None,
            "kv_lora_rank": file["attention.kv_lora_rank"],
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": key_size - rotated,
            "v_head_dim": file.get("attention.value_length_mla") or file["attention.value_length"],
            "head_dim": rotated,
            "num_key_value_heads": config["num_attention_heads"],
            "split_kv_b": bool(file.find("attn_k_b.weight")),
        }

    def write(self, config: Config) -> Fields:
        rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
        return {
            KV_HEADS: 1,
            "attention.q_lora_rank": config["q_lora_rank"] or 0,
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + rotated,
            "attention.value_length": rank,
            "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": rotated,
        }


class LatentYarn(Feature):
    """llama.cpp folds YaRN's factor into latent attention's scale. That agrees with transformers only if it is 1."""

    def read(self, file: Settings, config: Config) -> Config:
        rope = config["rope_parameters"]
        if rope["rope_type"] == "yarn":
            is_one = rope.get("mscale", 0) == rope.get("mscale_all_dim") and "attention_factor" not in rope
            require(is_one, "YaRN with an attention factor of its own")
        return {}


class HeadNorms(Feature):
    """Some sizes of GLM-4.5 normalise their queries and keys."""

    def read(self, file: Settings, config: Config) -> Config:
        return {"use_qk_norm": bool(file.find("attn_q_norm.weight"))}
