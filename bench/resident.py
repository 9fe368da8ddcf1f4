"""With no cap and no draft: decoding and a 512-token prompt, beside llama.cpp in the same format."""

from argparse import Namespace
from collections import defaultdict
from statistics import median

from bench import report
from bench.decode import PROMPT
from bench.prompt import text_of
from bench.tools import Tools, log

TOKENS = 128


def run(options: Namespace) -> None:
    tools = Tools(options.model)
    long = text_of(tools, options.text, 480)  # the chat template brings it to about 512
    cases = {
        "unquantised, decoding": (None, "BF16", PROMPT, TOKENS),
        "int4, decoding": ("int4", "Q4_0", PROMPT, TOKENS),
        "int4, a long prompt": ("int4", "Q4_0", long, 2),
    }
    rows = []
    for name, (quant, format, prompt, count) in cases.items():
        key = "decode_tokens_per_s" if count == TOKENS else "prompt_tokens_per_s"
        settings, speeds = tools.best_settings("llama.cpp", prompt, None, format, key), defaultdict(list)
        for _ in range(options.rounds):
            ours = tools.potluck(prompt, count, None, *(["--quant", quant] if quant else []))
            speeds["potluck"].append(ours[key])
            speeds["llama.cpp"].append(tools.peer("llama.cpp", prompt, count, None, settings, format)[key])
            log(f"  {name}: " + ", ".join(f"{tool} {values[-1]:.2f}" for tool, values in speeds.items()))
        mine, theirs = map(median, speeds.values())
        rows.append([name, f"{mine:.1f}", f"{theirs:.1f} ({format})", report.against(mine / theirs, 1, "{:.2f}x")])
    report.table(
        f"No cap and no draft, tokens/s, medians of {options.rounds}", ["", "potluck", "llama.cpp", "Ratio"], rows
    )
