"""Training through three members beside training alone: the losses must agree."""

import tempfile
from argparse import Namespace

from bench import report
from bench.cap import run_json_lines
from bench.pools import ENVIRONMENT, POTLUCK, WORK, open_pool
from bench.tools import ROOT, Tools

_STEPS = 6


def run(options: Namespace) -> None:
    tools, rows = Tools(options.draft), []
    with open_pool(tools.folder) as pool:
        layers = pool.fill("abc", "--threads", 1)
        for method in ("lora", "full"):
            command = [*POTLUCK, "train", tools.folder, "--data", ROOT / "examples" / "pirate.jsonl", "--json"]
            command += ["--method", method, "--steps", _STEPS, "--batch-size", 16, "--threads", 1, "--device", "cpu"]
            runs = []
            for where in (["--pool", pool.invite], []):
                with tempfile.TemporaryDirectory(dir=WORK) as out:
                    runs += run_json_lines([*command, "--out", out, *where], None, "", ENVIRONMENT)
            worst = max(abs(a - b) for a, b in zip(runs[0]["losses"], runs[1]["losses"], strict=True))
            losses = f"{runs[0]['losses'][0]:.3f} to {runs[0]['losses'][-1]:.3f}"
            speeds = [f"{run['tokens_per_s']:.0f}" for run in runs]
            rows.append([method, losses, report.at_most(worst, 1e-4, "{:.0e}"), *speeds])
    split = "+".join(str(len(own)) for own in layers.values())
    header = ["Method", "Loss", "Largest difference", "Pool, tokens/s", "Alone"]
    report.table(f"{tools.name}, layers {split}, {_STEPS} steps, one thread in each process", header, rows)
