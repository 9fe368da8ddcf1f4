"""A checkpoint with the shape of Llama 2 7B and random weights, in a thirteenth of its size."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from bench import rates, report
from bench.tools import WORK, Tools, log

CAP_MIB = 1024


def run(options: Namespace) -> None:
    tokenizer = Tools(options.model).tokenizer
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        log("Writing a 7B-shaped checkpoint")
        tokenizer.save_pretrained(folder)
        _write(Path(folder), transformers.LlamaConfig(vocab_size=len(tokenizer), dtype="bfloat16"))
        tools = Tools(folder)
        result = tools.potluck("Why is the sky blue?", 6, CAP_MIB)
        seconds = sum(file.stat().st_size / rates.disk_rate(file) for file in tools.files)
    rate = tools.size_bytes / seconds
    row = [
        f"{tools.size_bytes / 1e9:.1f} GB",
        str(len(result["token_ids"])),
        f"{result['decode_tokens_per_s']:.3f}",
        f"{rate / (tools.size_bytes - (CAP_MIB << 20)):.3f} (disk at {rate / 1e9:.1f} GB/s)",
        report.peak([result], CAP_MIB),
    ]
    report.table(
        f"A 7B-shaped model in {CAP_MIB} MiB, one run", ["Size", "Tokens", "Tokens/s", "Limit", "Peak RAM"], [row]
    )


def _write(folder: Path, config: transformers.LlamaConfig) -> None:
    """One tensor a file, so that writing needs little memory."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(2 * max(shape.numel() for shape in shapes.values()), generator=generator) * 0.02).bfloat16()
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(shapes)}
    for name, shape in shapes.items():
        start = int(torch.randint(len(pool) // 2, (), generator=generator))
        values = pool[start : start + shape.numel()].view(shape)
        save_file({name: values + 1 if len(shape) == 1 else values}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
