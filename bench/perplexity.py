"""What quantisation costs, beside stock transformers with every matrix rounded to Q4_0 by the `gguf` package."""

import json
import sys
from argparse import Namespace

from bench import report
from bench.cap import run_json
from bench.prompt import text_of
from bench.tools import PEER_PYTHON, ROOT, WORK, Tools

SEQ_LEN = 512


def run(options: Namespace) -> None:
    tools = Tools(options.model)
    text, path = text_of(tools, options.text, options.eval_tokens), WORK / "eval.txt"
    path.write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "potluck", "eval", tools.folder, "--data", path, "--seq-len", SEQ_LEN, "--json"]
    results = {
        quant: run_json([*command, "--device", "cpu", *(["--quant", quant] if quant else [])])
        for quant in (None, "int8", "int4")
    }
    job = {"model": str(tools.folder), "tokens": tools.tokenizer(text, verbose=False)["input_ids"], "seq_len": SEQ_LEN}
    plain = run_json([PEER_PYTHON, ROOT / "bench" / "peers" / "score_q4_0.py"], stdin=json.dumps(job))["perplexity"]
    exact, int8, int4 = (result["perplexity"] for result in results.values())
    rows = [
        ["unquantised", f"{exact:.3f}", "", ""],
        [
            "int8",
            f"{int8:.3f}",
            f"{int8 / exact - 1:+.2%}",
            "within 0.5%" + ("" if abs(int8 / exact - 1) <= 0.005 else ", MISSED"),
        ],
        [
            "int4",
            f"{int4:.3f}",
            f"{int4 / exact - 1:+.2%}",
            "no worse than plain" + ("" if int4 <= plain else ", MISSED"),
        ],
        ["plain Q4_0", f"{plain:.3f}", f"{plain / exact - 1:+.2%}", ""],
    ]
    title = f"Perplexity over {results[None]['tokens']:,} tokens, in windows of {SEQ_LEN}"
    report.table(title, ["Weights", "Perplexity", "Change", "Target"], rows)
