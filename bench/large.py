"""A checkpoint with the shape of Llama 2 7B and random weights, in a thirteenth of its size."""

from argparse import Namespace

import transformers

from bench import rates, report
from bench.checkpoints import random_checkpoint
from bench.tools import Tools

CAP_MIB = 1024


def run(options: Namespace) -> None:
    with random_checkpoint(transformers.LlamaConfig(), Tools(options.model).tokenizer) as tools:
        result = tools.potluck("Why is the sky blue?", 6, CAP_MIB, first_run=True)
        rate = rates.disk_rate(tools.files)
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
