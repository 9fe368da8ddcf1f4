"""How training grows with the model's depth and with the data, in one budget."""

from argparse import Namespace

import transformers

from bench import report
from bench.checkpoints import random_checkpoint
from bench.tools import Tools, sample_text
from bench.training import steady_rate, train

CAP_MIB, TOKENS = 700, 256
DEPTHS = (8, 16, 32)
DATA_CHARACTERS = 2_000_000


def run(options: Namespace) -> None:
    small, text = Tools(options.draft), sample_text(options.text)
    rows, earlier = [], None
    for depth in DEPTHS:
        config = transformers.LlamaConfig(
            hidden_size=1024, intermediate_size=4096, num_attention_heads=16, num_hidden_layers=depth
        )
        with random_checkpoint(config, small.tokenizer) as tools:
            result = train(tools, text, CAP_MIB, 4, 1, TOKENS)
        step_s = TOKENS / steady_rate([result])
        slope = f"{(step_s - earlier[1]) / (depth - earlier[0]):.3f}" if earlier else ""
        rows.append(
            [str(depth), f"{tools.size_bytes / 1e6:.0f} MB", f"{step_s:.2f}", slope, report.peak([result], CAP_MIB)]
        )
        earlier = depth, step_s
    header = ["Layers", "Size", "Seconds a step", "For each added layer", "Peak RAM"]
    report.table(f"LoRA at a width of 1,024 in {CAP_MIB} MiB", header, rows)

    rows = []
    for size in (DATA_CHARACTERS, 10 * DATA_CHARACTERS):
        result = train(small, (text * (1 + size // len(text)))[:size], CAP_MIB, 2, 1, TOKENS)
        rows.append([f"{size / 1e6:.0f} MB", report.peak([result], CAP_MIB)])
    report.table(f"LoRA on {small.name} in {CAP_MIB} MiB, tokenising included", ["Text", "Peak RAM"], rows)
