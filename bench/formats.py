"""GGUF files in each block type, with no cap and no draft, beside llama-server on the same files."""

from argparse import Namespace
from collections.abc import Iterator
from statistics import median

from bench import llama, rates, report
from bench.decode import PROMPT
from bench.prompt import text_of
from bench.tools import Tools, log

DENSE = ("Q8_0", "Q2_K", "Q3_K_M", "IQ4_XS", "IQ3_S", "IQ2_S")
MIXTURE = ("Q4_K_M",)
_PROMPT_TOKENS = 512
_DECODING, _READING = "decode_tokens_per_s", "prompt_tokens_per_s"


def chosen_files(options: Namespace) -> Iterator[tuple[Tools, str]]:
    for model, formats in ((options.mixture, options.mixture_formats), (options.model, options.formats)):
        if formats:
            tools = Tools(model)
            yield from ((tools, format) for format in formats)


def run(options: Namespace) -> None:
    rows, ram_rate = [], rates.ram_rate()
    for tools, format in chosen_files(options):
        if tools.name in options.mixture:
            long = text_of(tools, options.text, _PROMPT_TOKENS - len(tools.chat_tokens("")))
            tools.potluck(long, 1, None, format=format)  # a machine's first long prompt includes measurements
            rows.append(_compare(tools, format, PROMPT, 128, _DECODING, options.rounds))
            rows.append(_compare(tools, format, long, 1, _READING, options.rounds))
        else:
            rows.append(_compare(tools, format, PROMPT, options.tokens, _DECODING, options.rounds))
    header = ["File", "Size", "", "potluck", "llama.cpp", "Ratio", "llama-server's settings"]
    report.table(f"No cap, tokens/s, medians of {options.rounds}. RAM gives {ram_rate / 1e9:.1f} GB/s", header, rows)


def _compare(tools: Tools, format: str, prompt: str, count: int, key: str, rounds: int) -> list[str]:
    file, flags = tools.gguf(format), tools.best_settings("llama.cpp", prompt, None, format, key)
    job = f"decoding {count} tokens" if key == _DECODING else f"a prompt of {len(tools.chat_tokens(prompt))} tokens"
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(tools.potluck(prompt, count, None, format=format)[key])
        theirs.append(tools.peer("llama.cpp", prompt, count, None, flags, format)[key])
        log(f"  {file.stem}, {job}: potluck {ours[-1]:.1f}, llama.cpp {theirs[-1]:.1f}")
    speeds = [
        f"{median(ours):.1f}",
        f"{median(theirs):.1f}",
        report.against(median(ours) / median(theirs), 1, "{:.2f}x"),
    ]
    return [file.stem, f"{file.stat().st_size / 1e9:.2f} GB", job, *speeds, " ".join(llama.words(flags))]
