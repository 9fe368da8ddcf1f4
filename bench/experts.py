"""Mixtures of experts that do not fit their caps, beside llama-server: Granite, and a random one of 18 GB."""

import sys
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

from bench import llama, rates, report, tuning
from bench.cap import drop_from_page_cache, run_json_lines
from bench.gpu import models
from bench.gpu.setting import Row
from bench.shapes import QWEN_30B
from bench.tools import WORK, Tools

GRANITE_CAP_MIB, SHAPED_CAP_MIB = 1024, 4096
PROMPTS = {
    "prose": "Explain why the sky is blue, in two paragraphs.",
    "code": "Write a Python class for a least recently used cache.",
}
ROWS = ("granite", "shaped")
_TRIAL_TOKENS = 8


def run(options: Namespace) -> None:
    if "granite" in options.paged:
        _granite(options)
    if "shaped" in options.paged:
        _shaped(options)


def _granite(options: Namespace) -> None:
    """Greedy answers with no drafts. Each tool starts cold, and has read the prompt before its decoding is timed."""
    tools, cap_mib, rows = Tools(options.mixture), GRANITE_CAP_MIB, []
    flags = tools.best_settings("llama.cpp", PROMPTS["prose"], cap_mib)
    for name, prompt in PROMPTS.items():
        exact = tools.potluck(prompt, options.tokens, None)["token_ids"]
        ours, theirs = [], []
        for _ in range(options.rounds):
            ours.append(tools.potluck(prompt, options.tokens, cap_mib))
            theirs.append(tools.peer("llama.cpp", prompt, options.peer_tokens, cap_mib, flags))
        same = "yes" if all(one["token_ids"] == exact for one in ours) else "NO"
        rows.append([name, *_speeds(ours, theirs, 2.5), same, report.peak(ours, cap_mib)])
    header = ["Text", "Tokens/s", "llama.cpp", "Ratio", "Tokens as with no cap", "Peak RAM"]
    report.table(f"{tools.name} in bf16 and {cap_mib} MiB, medians of {options.rounds}", header, rows)


def _shaped(options: Namespace) -> None:
    """Both tools sample at temperature 1 with no filter, as greedy decoding of random weights repeats itself."""
    row, cap_mib = Row(QWEN_30B, is_gguf=True), SHAPED_CAP_MIB
    WORK.mkdir(parents=True, exist_ok=True)
    file = row.path(WORK) if row.path(WORK).exists() else models.write(row, WORK)
    flags = tuning.fastest(
        WORK / "trials" / f"llama.cpp-{file.stem}-{cap_mib}-sampled.json",
        *tuning.llama_choices(capped=True, long_prompt=False),
        lambda flags: sample_llama(file, _TRIAL_TOKENS, flags, seed=0)["decode_tokens_per_s"],
    )
    ours, theirs, disk = [], [], []
    for seed in range(1, options.rounds + 1):
        disk.append(rates.disk_rate([file]))
        ours.append(sample_potluck(file, options.tokens, seed))
        theirs.append(sample_llama(file, options.peer_tokens, flags, seed))
    variety = min(len(set(one["token_ids"])) / len(one["token_ids"]) for one in ours + theirs)
    share = median(map(read_rate, ours)) / median(disk)
    cells = [
        *_speeds(ours, theirs, 3.0),
        f"{median(one['bytes_read'] / one['passes'] for one in ours) / 1e6:.0f} MB",
        report.against(share, 0.75, "{:.0%}") + f" of {median(disk) / 1e9:.1f} GB/s",
        f"{variety:.0%}",
        report.peak(ours, cap_mib),
    ]
    header = ["Tokens/s", "llama.cpp", "Ratio", "Read for a token", "Rate", "Distinct tokens", "Peak RAM"]
    report.table(f"{file.stem}, random, in {cap_mib} MiB, medians of {options.rounds}", header, [cells])


def sample_potluck(file: Path, count: int, seed: int) -> Any:
    command = [sys.executable, "-m", "potluck", "run", file, "--json", "--device", "cpu", "--draft", "none", "--raw"]
    command += ["--temperature", 1, "--top-k", 0, "--top-p", 1, "--seed", seed, "--ignore-eos", "--max-tokens", count]
    drop_from_page_cache([file])
    variables = {"POTLUCK_CACHE": str(WORK / "cache")}
    return run_json_lines([*command, "--ram", f"{SHAPED_CAP_MIB}MiB"], SHAPED_CAP_MIB, "a", variables)[0]


def sample_llama(file: Path, count: int, flags: llama.Flags, seed: int) -> Any:
    """It has no record of earlier runs, so a first answer, which is not timed, fills its page cache."""
    request = {"samplers": ["temperature"], "temperature": 1, "ignore_eos": True, "return_tokens": True}
    with llama.serving(file, count + _TRIAL_TOKENS, SHAPED_CAP_MIB, flags) as server:
        server.ask("/completion", request | {"prompt": [1], "n_predict": _TRIAL_TOKENS // 2, "seed": 1000 + seed})
        reply = server.ask("/completion", request | {"prompt": [0], "n_predict": count, "seed": seed})
    return {"token_ids": reply["tokens"], "decode_tokens_per_s": reply["timings"]["predicted_per_second"]}


def read_rate(answer: dict[str, Any]) -> float:
    """Bytes a second, wrong prefetches included. The prompt is one token, so every pass is a decoding step."""
    decoding_s = (len(answer["token_ids"]) - 1) / answer["decode_tokens_per_s"]
    return answer["bytes_read"] / (answer["first_token_s"] + decoding_s)


def _speeds(ours: list[Any], theirs: list[Any], target: float) -> list[str]:
    own, peer = (median(one["decode_tokens_per_s"] for one in runs) for runs in (ours, theirs))
    return [f"{own:.2f}", f"{peer:.2f}", report.against(own / peer, target, "{:.1f}x")]
