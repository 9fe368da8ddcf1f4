"""LoRA in a small budget against peft with none, and on a model that is nine times its budget."""

import json
from argparse import Namespace

import transformers

from bench import report
from bench.cap import run_json
from bench.checkpoints import random_checkpoint
from bench.tools import PEER_PYTHON, ROOT, Tools, log, sample_text
from bench.training import seconds, steady_rate, train

CAP_MIB, LARGE_CAP_MIB = 1024, 1536
TOKENS, STEPS, RATE = 256, 4, 5e-4


def run(options: Namespace) -> None:
    tools, text = Tools(options.model), sample_text(options.text)
    tokens = tools.tokenizer(text[: 20 * TOKENS * STEPS])["input_ids"]
    job = {
        "model": str(tools.folder),
        "lr": RATE,
        "windows": [tokens[TOKENS * step :][:TOKENS] for step in range(STEPS)],
    }
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(train(tools, text, CAP_MIB, STEPS, 1, TOKENS, "--lr", RATE, "--no-shuffle"))
        theirs.append(run_json([PEER_PYTHON, ROOT / "bench" / "peers" / "train_peft.py"], None, json.dumps(job)))
        log(f"  peft: {seconds(theirs[-1]['steps'])}")
    rows = [
        [
            name,
            report.cap_name(cap),
            f"{steady_rate(runs):.1f}",
            f"{runs[0]['steps'][0]['loss']:.5f}",
            report.peak(runs, cap),
        ]
        for name, runs, cap in (("potluck", ours, CAP_MIB), ("peft, float32", theirs, None))
    ]
    ratio = report.against(steady_rate(ours) / steady_rate(theirs), 1, "{:.2f}x")
    report.table(
        f"LoRA, rank 8, {TOKENS} tokens a step: {ratio}", ["Tool", "Cap", "Tokens/s", "First loss", "Peak RAM"], rows
    )

    with random_checkpoint(transformers.LlamaConfig(), tools.tokenizer) as large:
        result = train(large, text, LARGE_CAP_MIB, 2, 1, TOKENS)
    row = [f"{large.size_bytes / 1e9:.1f} GB", str(len(result["losses"])), f"{result['tokens_per_s']:.2f}"]
    header = ["Size", "Steps", "Tokens/s", "Peak RAM"]
    report.table(
        f"LoRA on a 7B-shaped model in {LARGE_CAP_MIB} MiB", header, [[*row, report.peak([result], LARGE_CAP_MIB)]]
    )
