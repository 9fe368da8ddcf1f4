import argparse
import platform
from pathlib import Path

import torch

from bench import decode, large, prompt, rates

BENCHMARKS = {"decode": decode, "prompt": prompt, "large": large}

parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Measure potluck beside its peers.")
parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--rounds", type=int, default=3, help="turns that each tool gets")
parser.add_argument("--tokens", type=int, default=48, help="tokens to decode")
parser.add_argument(
    "--peer-tokens", type=int, default=12, help="tokens for a peer under a cap, where each takes seconds"
)
parser.add_argument("--text", type=Path, help="the long prompt's text (default: the licence, repeated)")
parser.add_argument("--prompt-tokens", type=int, default=4000)
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark named {min(unknown)}")

print(
    f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads: "
    f"GEMM {rates.gemm_rate() / 1e9:.0f} GFLOP/s, RAM {rates.ram_rate() / 1e9:.1f} GB/s",
    flush=True,
)
for name in options.names or BENCHMARKS:
    BENCHMARKS[name].run(options)
