"""Large checkpoints with random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from bench.tools import WORK, Tools, log


@contextmanager
def random_checkpoint(
    config: transformers.PreTrainedConfig, tokenizer: transformers.PreTrainedTokenizerBase
) -> Iterator[Tools]:
    """One tensor a file, so that writing needs little memory."""
    log("Writing a checkpoint with random weights")
    config.vocab_size, config.dtype = len(tokenizer), torch.bfloat16
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        generator = torch.Generator().manual_seed(0)
        pool = (torch.randn(2 * max(shape.numel() for shape in shapes.values()), generator=generator) * 0.02).bfloat16()
        files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(shapes)}
        for name, shape in shapes.items():
            start = int(torch.randint(len(pool) // 2, (), generator=generator))
            values = pool[start : start + shape.numel()].view(shape)
            # Large embeddings make each token's route its own, rather than that of the context.
            values = values + 1 if len(shape) == 1 else values * 50 if "embed" in name else values
            save_file({name: values}, Path(folder, files[name]))
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        del pool, values
        yield Tools(folder)
