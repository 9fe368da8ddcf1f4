"""Run llama.cpp's converter on many folders in one process: convert.py LLAMA_CPP FOLDER...

It has a `gguf` package of its own, so this is a process of its own. Each FOLDER becomes FOLDER.gguf.
"""

import json
import logging
import re
import sys
import traceback
from pathlib import Path


def as_published(config):
    """The converter follows published configs, and transformers saves some settings in newer words."""
    if config["model_type"] == "granitemoehybrid":
        old = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [old.get(kind, kind) for kind in config["layer_types"]]
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "mamba": "M", "moe": "E", "mlp": "-"}
        config["hybrid_override_pattern"] = "".join(letters.get(kind, "*") for kind in config["layers_block_type"])
        if "E" not in config["hybrid_override_pattern"]:
            del config["num_experts_per_tok"], config["n_routed_experts"], config["n_group"], config["topk_group"]
    return config


def use_the_tiny_tokenizer(base):
    """Each family looks for its own tokenizer, and knows it by a hash."""

    def vocabulary(converter):
        tokens = json.loads((converter.dir_model / "tokenizer.json").read_bytes())["model"]["vocab"]
        return list(tokens), [3 if token.startswith("<|") else 1 for token in tokens], "gpt-2"

    base.TextModel.get_vocab_base = vocabulary


def convert(folder):
    import gguf
    from conversion import base, get_model_class

    use_the_tiny_tokenizer(base)
    config = as_published(json.loads((folder / "config.json").read_bytes()))
    own = get_model_class(config["architectures"][0])

    class Converter(own):
        model_arch, no_mtp = own.model_arch, True
        set_vocab = base.TextModel._set_vocab_gpt2

        def map_tensor_name(self, name, *arguments, **options):
            # transformers saves Kimi Linear's dense layers under the name of its experts.
            name = re.sub(r"block_sparse_moe(?=\.(gate|up|down)_proj)", "mlp", name)
            return super().map_tensor_name(name, *arguments, **options)

    partial = folder.with_suffix(".partial")
    Converter(folder, gguf.LlamaFileType.ALL_F32, partial, hparams=config, eager=True).write()
    partial.rename(folder.with_suffix(".gguf"))


if __name__ == "__main__":
    source, *folders = map(Path, sys.argv[1:])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    logging.disable(logging.WARNING)
    for folder in folders:
        try:
            convert(folder)
        except Exception:
            folder.with_suffix(".error").write_text(traceback.format_exc())
