import argparse
import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from bench import report
from bench.counts import rows
from bench.counts.figures import TARGETS, figures
from bench.counts.rows import Counted
from bench.shapes import LLAMA_8B, QWEN_30B
from bench.tools import WORK

TITLES = {
    "dense": "8B Q4_K_M, resident: one token",
    "mixture": "30B-A3B Q4_K_M, resident: one token",
    "split": "30B-A3B Q4_K_M, --vram 11GiB --ram 24GiB: one token",
    "lora": "8B Q4_K_M, LoRA: one step of 512 tokens",
}

parser = argparse.ArgumentParser(prog="make counts ARGS=", description="Count launches, waits and bytes with no card.")
parser.add_argument("names", nargs="*", metavar="ROW", help=f"any of {', '.join(TITLES)} (default: all)")
parser.add_argument("--lines", type=int, default=0, metavar="N", help="list the N source lines that count most")
parser.add_argument("--layers", type=int, help="cut the models to this many layers, which is quicker")
parser.add_argument("--tokens", type=int, default=32, help="for split: tokens to count. Twice as many more follow")
parser.add_argument("--vram", help="for every row, in place of its own")
parser.add_argument("--no-triton", action="store_true", help="count the plain torch path")
options = parser.parse_args()
if unknown := set(options.names) - set(TITLES):
    parser.error(f"there is no row named {min(unknown)}")
dense, mixture = (replace(shape, layers=options.layers or shape.layers) for shape in (LLAMA_8B, QWEN_30B))


def count(name: str, folder: Path) -> Counted:
    settings = {"triton": not options.no_triton, "vram": options.vram}
    if name == "lora":
        return rows.train(folder, dense, 512, **settings)
    if name == "split":
        settings |= {"vram": options.vram or "11GiB", "ram": "24GiB"}
        return rows.decode(folder, mixture, options.tokens, 2 * options.tokens, **settings)
    return rows.decode(folder, dense if name == "dense" else mixture, 2, **settings)


def list_lines(counted: Counted) -> None:
    for kind in ("launches", "waits", "card_bytes", "link_bytes"):
        lines = sum((getattr(tally, kind) for tally in counted.tallies), Counter()).most_common(options.lines)
        cells = [[line, f"{total / len(counted.tallies):,.1f}"] for line, total in lines]
        report.table(f"By line: {kind}", ["Line", "Mean"], cells)


WORK.mkdir(parents=True, exist_ok=True)
os.environ.setdefault("POTLUCK_CACHE", str(WORK / "cache"))
for name in options.names or TITLES:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        counted = count(name, Path(folder))
    cells = []
    for label, value in figures(name, counted, mixture.layers).items():
        form, target = "{:,.0f}" if value >= 100 else "{:.3g}", TARGETS[name].get(label)
        cells.append([label, form.format(value) if target is None else report.at_most(value, target, form)])
    report.table(TITLES[name], ["Counted on a stand-in", "Figure"], cells)
    if options.lines:
        list_lines(counted)
