"""A long prompt that was read before a restart, and comes again with a new last sentence."""

import shutil
from argparse import Namespace
from statistics import median
from typing import Any

from bench import report
from bench.cap import drop_from_page_cache
from bench.prompt import CAP_MIB, text_of
from bench.tools import WORK, Tools, log
from potluck.cache import PREFIXES
from potluck.units import format_size

TARGET = 30
TOKENS = 8
FOLDER = WORK / "cache" / PREFIXES
FIRST_QUESTION = "What is the text above about? Answer in one sentence."
NEW_QUESTION = "Now list three things that this text allows its reader to do, with the most important one first."


def answer(tools: Tools, text: str, question: str, size: str = "8GiB", cap_mib: int | None = CAP_MIB) -> Any:
    """In a new process. What it adds to the cache stays there."""
    drop_from_page_cache(FOLDER.glob("*"))
    result = tools.potluck(f"{text}\n\n{question}", TOKENS, cap_mib, "--prefix-cache", size)
    log(f"{result['cached_tokens']} tokens cached, and the first new one after {result['first_token_s']:.2f} s")
    return result


def answer_again(tools: Tools, text: str) -> Any:
    """The new sentence is taken out of the cache afterwards, so that it is new in every round."""
    before = set(FOLDER.iterdir())
    result = answer(tools, text, NEW_QUESTION)
    for path in set(FOLDER.iterdir()) - before:
        path.unlink()
    return result


def run(options: Namespace) -> None:
    tools = Tools(options.model)
    text = text_of(tools, options.text, options.prompt_tokens)
    shutil.rmtree(FOLDER, ignore_errors=True)
    try:
        first = answer(tools, text, FIRST_QUESTION)
        size_bytes = sum(path.stat().st_size for path in FOLDER.iterdir())
        again = [answer_again(tools, text) for _ in range(options.rounds)]
    finally:
        shutil.rmtree(FOLDER, ignore_errors=True)
    uncached = answer(tools, text, NEW_QUESTION, "off")

    def row(name: str, runs: list[Any], *verdicts: str) -> list[str]:
        counts = (f"{runs[0][key]:,}" for key in ("prompt_tokens", "cached_tokens"))
        return [name, *counts, f"{seconds(runs):.2f}", *verdicts, report.peak(runs, CAP_MIB)]

    sooner = report.against(first["first_token_s"] / seconds(again), TARGET, "{:.0f} times")
    are_equal = all(one["token_ids"] == uncached["token_ids"] for one in again)
    rows = [
        row("The first time", [first], "", ""),
        row("A new last sentence, with no cache", [uncached], "", ""),
        row(f"The same after a restart, median of {len(again)}", again, sooner, "equal" if are_equal else "DIFFERENT"),
    ]
    header = ["Run", "Prompt", "Cached", "First token, s", "Sooner", f"Next {TOKENS} tokens", "Peak RAM"]
    report.table(
        f"A prompt in {report.cap_name(CAP_MIB)}, which leaves {format_size(size_bytes)} on disk", header, rows
    )


def seconds(runs: list[Any]) -> float:
    return median(one["first_token_s"] for one in runs)
