"""The same GGUF files in potluck and in llama.cpp, with no draft. And a fine-tune's way back to llama.cpp."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import median

from bench import llama, report
from bench.cap import run_json
from bench.decode import PROMPT
from bench.prompt import text_of
from bench.tools import ROOT, WORK, Tools, log

_QUESTION = "What is the capital of Spain?"
_ANSWER_TOKENS = 200


def run(options: Namespace) -> None:
    tools, rows = Tools(options.model), []
    long = text_of(tools, options.text, 480)  # the chat template brings it to about 512
    for format, cap, prompt, count, target in (
        ("Q4_K_M", None, PROMPT, 128, 0.9),
        ("Q4_K_M", None, long, 2, 0.9),
        ("Q8_0", 1024, PROMPT, options.tokens, 1.5),
    ):
        job, key = ("a long prompt", "prompt_tokens_per_s") if prompt is long else ("decoding", "decode_tokens_per_s")
        settings, ours, theirs = tools.best_settings("llama.cpp", prompt, cap, format, key), [], []
        for _ in range(options.rounds):
            ours.append(tools.potluck(prompt, count, cap, format=format, first_run=bool(cap)))
            theirs.append(
                tools.peer(
                    "llama.cpp", prompt, min(count, options.peer_tokens) if cap else count, cap, settings, format
                )
            )
            log(f"  {format}, {job}: potluck {ours[-1][key]:.2f}, llama.cpp {theirs[-1][key]:.2f}")
        speeds = [median(one[key] for one in runs) for runs in (ours, theirs)]
        ratio = report.against(speeds[0] / speeds[1], target, "{:.2f}x")
        rows.append(
            [format, report.cap_name(cap), job, *(f"{one:.2f}" for one in speeds), ratio, report.peak(ours, cap)]
        )
    header = ["File", "Memory", "", "potluck", "llama.cpp", "Ratio", "Peak RAM"]
    report.table(f"GGUF files, tokens/s, medians of {options.rounds}", header, rows)
    _hand_over(Tools(options.draft))


def _hand_over(tools: Tools) -> None:
    potluck = [sys.executable, "-m", "potluck"]
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        adapter, file = Path(scratch, "pirate"), Path(scratch, "pirate.gguf")
        run_json(
            [*potluck, "train", tools.folder, "--data", ROOT / "examples" / "pirate.jsonl", "--out", adapter, "--json"]
        )
        subprocess.run([*potluck, "export", adapter, "--out", file, "--quant", "int8"], check=True, capture_output=True)
        asking = [_QUESTION, "--temperature", 0, "--max-tokens", _ANSWER_TOKENS, "--json"]
        answers = {
            "llama.cpp, the base": _llama_answer(tools.gguf("Q8_0")),
            "potluck, the adapter": run_json([*potluck, "run", tools.folder, "--adapter", adapter, *asking]),
            "llama.cpp, the exported file": _llama_answer(file),
        }
    rows = [[name, repr(one["text"][:100]), one["finish_reason"]] for name, one in answers.items()]
    report.table(_QUESTION, ["", "Answer", "End"], rows)


def _llama_answer(file: Path) -> dict[str, str]:
    with llama.serving(file, 2 * _ANSWER_TOKENS) as server:
        return server.chat(_QUESTION, _ANSWER_TOKENS)
