"""Full training with its state on disk: its share of the processor's rate, and what a cut budget costs."""

import statistics
from argparse import Namespace

from bench import rates, report
from bench.tools import Tools, sample_text
from bench.training import train

CAP_MIB, SMALL_CAP_MIB = 2048, 700
BATCH, SEQ_LEN = 4, 512


def run(options: Namespace) -> None:
    text, small = sample_text(options.text), Tools(options.draft)
    runs = {None: [], SMALL_CAP_MIB: []}
    for _ in range(options.rounds):
        for cap, own in runs.items():
            own.append(train(small, text, cap, 3, BATCH, SEQ_LEN, "--method", "full"))
    speeds = {cap: statistics.median(one["tokens_per_s"] for one in own) for cap, own in runs.items()}
    rows = [
        [
            report.cap_name(cap),
            f"{speeds[cap]:.1f}",
            " ".join(f"{loss:.6f}" for loss in own[0]["losses"]),
            report.peak(own, cap),
        ]
        for cap, own in runs.items()
    ]
    ratio = report.at_most(speeds[None] / speeds[SMALL_CAP_MIB], 2, "{:.2f}x")
    report.table(f"Full training of {small.name}: {ratio} the time", ["Cap", "Tokens/s", "Losses", "Peak RAM"], rows)

    tools, before = Tools(options.model), rates.gemm_rate()
    share = 2 * SEQ_LEN / len(tools.tokenizer(text, verbose=False)["input_ids"])  # two windows
    result = train(tools, text, CAP_MIB, 2, BATCH, SEQ_LEN, "--method", "full", "--holdout", share)
    gemm, parameters = max(before, rates.gemm_rate()), tools.size_bytes / 2
    row = [
        f"{result['tokens_per_s']:.2f}",
        f"{report.against(result['tokens_per_s'] * 6 * parameters / gemm, 0.4, '{:.0%}')} of {gemm / 1e9:.0f} GFLOP/s",
        f"{result['steps'][0]['held_out_loss_before']:.4f} to {result['held_out_loss']:.4f}",
        f"{result['saving_s']:.1f} s of {sum(step['seconds'] for step in result['steps']) + result['saving_s']:.0f}",
        report.peak([result], CAP_MIB),
    ]
    header = ["Tokens/s", "Share of the GEMM rate", "Held-out loss", "Saving", "Peak RAM"]
    report.table(f"Full training of {tools.name} in {CAP_MIB} MiB, {BATCH * SEQ_LEN} tokens a step", header, [row])
    falling(tools, text)


def falling(tools: Tools, text: str) -> None:
    """Each step takes the same passage, so that its losses can be compared with each other."""
    passage = tools.tokenizer.decode(tools.tokenizer(text[-20 * SEQ_LEN :])["input_ids"][:250])
    result = train(tools, passage, CAP_MIB, 3, 1, SEQ_LEN, "--method", "full")
    row = [" ".join(f"{loss:.4f}" for loss in result["losses"]), report.peak([result], CAP_MIB)]
    report.table("The same, three steps on one passage of 250 tokens", ["Losses", "Peak RAM"], [row])
