"""Needs only the standard library. The parts need no install: they take `src`, and any wheels, from their path."""

import argparse
import json
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.gpu import machine, running, schedule, summary
from bench.gpu.schedule import IN_TURN, PARTS, TOGETHER, TOTAL_S

ROOT = Path(__file__).parents[2]

parser = argparse.ArgumentParser(prog="make gpu ARGS=", description="Test and time potluck on this machine's card.")
parser.add_argument("names", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report", help="a folder")
parser.add_argument("--work", type=Path, default=ROOT / "build" / "gpu", help="a folder with 48 GB free")
parser.add_argument("--seconds", type=float, help=f"for all the parts, whose limits scale with it (default: {TOTAL_S})")
parser.add_argument("--rehearse", action="store_true", help="with tiny models on the CPU. Tests are only collected")
options = parser.parse_args()
if unknown := set(options.names) - set(PARTS):
    parser.error(f"there is no part named {min(unknown)}. Choose from {', '.join(PARTS)}")
if options.seconds is None:
    options.seconds = TOTAL_S * (3 if options.rehearse else 1)  # with few cores, the first parts take turns
if not options.seconds > 0:
    parser.error("--seconds must be more than 0")

deadline = time.monotonic() + options.seconds - running.GRACE_S
names, work = schedule.with_needs(options.names or PARTS), options.work.absolute()
cores = os.cpu_count() or 1
wheels = sorted((ROOT / "build" / "wheels").glob("*.whl"))
path = [ROOT, ROOT / "src", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *wheels]
os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every part would compile transformers again
outcomes: dict[str, running.Outcome] = {}
reporting = threading.Lock()


def card_tests() -> list[object]:
    """Every test in the files that take a card from `cards`, and those elsewhere that have CUDA in their names."""
    texts = {file: file.read_text() for file in sorted((ROOT / "tests").rglob("test_*.py"))}
    whole = [file for file, text in texts.items() if re.search(r"kernel_card|\bREAL\b", text)]
    partly = [file for file, text in texts.items() if "torch.cuda.is_available" in text and file not in whole]
    chosen = " or ".join([*(file.name for file in whole), "cuda"])
    manner = ["--collect-only"] if options.rehearse else ["-n", max(1, cores // 2)]
    options_of_pytest = ["-q", "--tb=short", "-rfE", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    return ["pytest", *options_of_pytest, *manner, "-k", chosen, *whole, *partly]


def command_of(part: schedule.Part, figures_file: Path) -> list[object]:
    if part.kind == "tests":
        return card_tests()
    if part.kind == "doctor":
        return ["potluck", "doctor", "--check"]
    return ["bench.gpu.part", part.kind, part.row, models, figures_file, *(["--rehearse"] if options.rehearse else [])]


def run_part(name: str) -> None:
    part, figures_file = PARTS[name], scratch / f"{name}.jsonl"
    # Rates and races that were measured in a crowd must not reach the timed rows. The int4 copy must.
    variables = {"POTLUCK_CACHE": str(cache if name in IN_TURN or part.kind == "quantise" else crowded_cache)}
    if name in TOGETHER:
        variables |= {"OMP_NUM_THREADS": str(part.threads), "OMP_WAIT_POLICY": "passive"}
    scale = options.seconds / TOTAL_S
    limit_s = scale * schedule.limit_s(name, names, (deadline - time.monotonic()) / scale)
    outcome = running.run([sys.executable, "-m", *command_of(part, figures_file)], variables, limit_s, figures_file)
    with reporting:
        outcomes[name] = outcome
        write_report()
        print(f"{name}: {outcome.problem or 'done'} ({outcome.seconds:.0f} s)", flush=True)


def write_report() -> None:
    (options.report / "report.md").write_text(f"{summary.tables(outcomes)}\n\n{summary.details(outcomes)}\n")
    figures = {name: {"problem": one.problem, "seconds": one.seconds, **one.figures} for name, one in outcomes.items()}
    (options.report / "figures.json").write_text(json.dumps(figures, indent=1))
    (options.report / "output.txt").write_text("".join(f"==== {name}\n{one.log}\n" for name, one in outcomes.items()))


ram_bytes = machine.check(needs_card=not options.rehearse)
options.report.mkdir(parents=True, exist_ok=True)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: running.cancel())
with machine.folders(work, ram_bytes, options.rehearse) as (models, scratch):
    cache, crowded_cache = (machine.make_cache(scratch / name, work) for name in ("cache", "crowded-cache"))
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(run_part, [name for name in names if name in TOGETHER]))
    for name in names:
        if name in IN_TURN:
            run_part(name)
print(f"\n{summary.tables(outcomes)}\n\nProfiles and each part's output are in {options.report}.")
sys.exit(any(outcome.problem for outcome in outcomes.values()))
