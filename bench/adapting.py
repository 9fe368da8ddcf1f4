"""LoRA by three real volunteers inside a budget, beside one of them alone."""

from argparse import Namespace

from bench import report
from bench.crowds import train_together
from bench.tools import Tools, sample_text

_RAM_MIB = 900
_OPTIONS = ["--steps", 16, "--sync-every", 4, "--batch-size", 2, "--seq-len", 64, "--lr", 3e-3, "--holdout", 0.01]


def run(options: Namespace) -> None:
    tools, rows = Tools(options.draft), []
    for count in (3, 1):
        real = train_together(tools.folder, sample_text(options.text), _OPTIONS, [("--ram", f"{_RAM_MIB}MiB")] * count)
        peak = report.peak([{"peak_ram_bytes": size} for size in real["peaks"]], _RAM_MIB)
        rows.append(
            [str(count), f"{sum(one['tokens'] for one in real['rounds']):,}", f"{real['held_out_loss']:.4f}", peak]
        )
    header = ["Volunteers", "Tokens", "Held-out loss", "A volunteer's peak"]
    report.table(f"{tools.name}, {' '.join(map(str, _OPTIONS))}", header, rows)
