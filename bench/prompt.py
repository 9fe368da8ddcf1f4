"""A long prompt, whose KV cache does not fit under the cap, against the same with no cap."""

from argparse import Namespace
from pathlib import Path
from statistics import median

from bench import report
from bench.tools import Tools, log, sample_text

CAP_MIB = 1024
TARGET = 0.7


def text_of(tools: Tools, path: Path | None, count: int) -> str:
    """The first `count` tokens of a file, or of the licence repeated."""
    text = sample_text(path)
    tokens = tools.tokenizer(text[: count * 20], verbose=False)["input_ids"][:count]
    if len(tokens) < count:
        raise SystemExit(f"the text has only {len(tokens)} tokens, and {count} are needed")
    return tools.tokenizer.decode(tokens)


def run(options: Namespace) -> None:
    tools = Tools(options.model)
    text = text_of(tools, options.text, options.prompt_tokens)
    runs: dict[int | None, list[dict]] = {None: [], CAP_MIB: []}
    for _ in range(options.rounds):
        for cap, done in runs.items():
            done.append(tools.potluck(text, 4, cap, "--raw", first_run=True))
            log(f"Long prompt, {report.cap_name(cap)}: {done[-1]['first_token_s']:.1f} s")
    speed = {cap: median(one["prompt_tokens"] / one["first_token_s"] for one in done) for cap, done in runs.items()}
    first = runs[None][0]
    rows = [
        [
            report.cap_name(cap),
            f"{speed[cap]:.1f}",
            report.against(speed[cap] / speed[None], TARGET, "{:.0%}") if cap else "",
            f"{median(one['decode_tokens_per_s'] for one in done):.2f}",
            "equal" if all(one["token_ids"] == first["token_ids"] for one in done) else "DIFFERENT",
            report.peak(done, cap),
        ]
        for cap, done in runs.items()
    ]
    header = ["Memory", "Prompt, tokens/s", "Against no cap", "Decoding after it", "Next 4 tokens", "Peak RAM"]
    report.table(f"A prompt of {first['prompt_tokens']:,} tokens, medians of {options.rounds}", header, rows)
