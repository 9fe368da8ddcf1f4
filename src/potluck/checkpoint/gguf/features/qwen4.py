"""What only the experimental Qwen4 has."""

from potluck.checkpoint.gguf.features.recurrent import LINEAR
from potluck.checkpoint.gguf.features.sparse import RATIOS
from potluck.checkpoint.gguf.settings import Config, Feature, Fields, Settings, Wide, require

# The model's buffers that GGUF has as keys. A config holds them too, under the buffers' names.
HASHES = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_SIZES = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}


class PooledIndexer(Feature):
    """Every layer with attention has one."""

    def read(self, file: Settings, config: Config) -> Config:
        ratio = file.common(RATIOS)
        require(file.each(RATIOS) == _ratios(config, ratio), file.quote(RATIOS))
        return {"indexer_compress_ratio": ratio, "indexer_kv_heads": 1}

    def write(self, config: Config) -> Fields:
        return {RATIOS: _ratios(config, config["indexer_compress_ratio"])}


class Ngrams(Feature):
    """One layer may add embeddings of the last few tokens, which are found by hashing."""

    def read(self, file: Settings, config: Config) -> Config:
        if not (layers := file.get("ple.layers")):
            return {}
        require(len(layers) == 1, file.quote("ple.layers"))
        file.get("ple.image_token_id")
        found = {name: file[key] for name, key in (_SIZES | HASHES).items()}
        sizes, rows = found["ngram_heads_vocab_sizes"], file.tensors["per_layer_token_embd.weight"].shape[0]
        require(sizes[0] < rows, file.quote("ple.head_vocab_sizes"))
        return found | {
            "ple_layer_ids": [layers[0] + 1],
            "ple_embed_dim": file["embedding_length_per_layer_input"] * len(sizes),
            "eos_token_id": file["ple.eos_token_id"],  # n-grams do not reach across it
            "ngram_vocab_size_base": sizes[0],
            "make_ngram_vocab_size_divisible_by": rows,
        }

    def write(self, config: Config) -> Fields:
        if not (layers := config["ple_layer_ids"]):
            return {}
        require(len(layers) == 1, "n-gram embeddings in several layers")
        end = config["eos_token_id"]
        return {
            **{key: config[name] for name, key in _SIZES.items()},
            **{key: Wide(config[name]) for name, key in HASHES.items()},
            "ple.layers": [layers[0] - 1],
            "ple.eos_token_id": end[0] if isinstance(end, list) else end,
            "embedding_length_per_layer_input": config["ple_embed_dim"] // len(config["ngram_heads_offsets"]),
        }


def _ratios(config: Config, ratio: int) -> list[int]:
    return [0 if kind == LINEAR else ratio for kind in config["layer_types"]]
