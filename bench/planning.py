"""`potluck plan` against what then happens: its speeds, and its smallest budgets."""

import statistics
import sys
from argparse import Namespace
from typing import Any

from bench import report, training
from bench.cap import RunFailed, run_json_lines
from bench.tools import WORK, Tools, log, sample_text

_PROMPT, _CONTEXT, _SEQ_LEN, _STEPS = "Tell me about the sea.", 64, 256, 3
# Whether it is the small model, the cap in MiB, the method and batch of training, and --quant.
_SETTINGS = (
    (False, 1024, None, None), (False, 2560, None, None), (False, None, None, None), (False, 1024, None, "int8"),
    (False, 1024, None, "int4"), (False, 2560, None, "int4"),
    (True, 600, None, None), (True, 1024, None, None), (True, 1024, None, "int4"),
    (False, 1024, ("lora", 1), None), (False, 2560, ("lora", 1), "int4"),
    (True, 700, ("lora", 4), None), (True, None, ("lora", 4), None), (True, 1024, ("lora", 2), "int8"),
    (True, 700, ("full", 4), None), (True, None, ("full", 4), None),
)  # fmt: skip


def run(options: Namespace) -> None:
    models, text, rows, errors = (Tools(options.model), Tools(options.draft)), sample_text(options.text), [], []
    for number, (small, cap_mib, job, quant) in enumerate(_SETTINGS):
        plan = _plan(models[small], cap_mib, job, quant, "--measure" * (not number))
        rate = statistics.median(
            _rate(models[small], text, cap_mib, job, quant, options.tokens) for _ in range(options.rounds)
        )
        errors.append(plan["tokens_per_s"] / rate - 1)
        rows.append([
            models[small].name, f"{job[0]}, {job[1] * _SEQ_LEN:,} tokens a step" if job else "running", quant or "",
            report.cap_name(cap_mib), f"{plan['tokens_per_s']:.3g}", f"{rate:.3g}", f"{errors[-1]:+.0%}",
            plan["limited_by"],
        ])  # fmt: skip
        log("  " + ", ".join(rows[-1]))
    report.table("Tokens/s", ["Model", "Job", "--quant", "Cap", "Predicted", "Measured", "Error", "Limit"], rows)
    sizes = list(map(abs, errors))
    median, worst = report.at_most(statistics.median(sizes), 0.15, "{:.0%}"), report.at_most(max(sizes), 0.35, "{:.0%}")
    print(f"\nMedian error {median}, worst {worst}.")
    _try_smallest_budgets(models, text)


def _try_smallest_budgets(models: tuple[Tools, Tools], text: str) -> None:
    rows = []
    for small, job, quant in (
        (False, None, None),
        (False, None, "int4"),
        (True, ("lora", 1), None),
        (True, ("full", 1), None),
    ):
        cap_mib = _plan(tools := models[small], None, job, quant)["min_ram_bytes"] >> 20
        try:
            peak = report.peak([_result(tools, text, cap_mib, job, quant, 4)], cap_mib)
        except RunFailed as failure:
            peak = f"FAILED: {failure}"
        rows.append([tools.name, job[0] if job else "running", quant or "", report.cap_name(cap_mib), peak])
    report.table("Under a cap of the smallest budget that plan names", ["Model", "Job", "--quant", "Cap", "Peak"], rows)


def _plan(tools: Tools, cap_mib: int | None, job: tuple[str, int] | None, quant: str | None, *more: str) -> Any:
    command = [sys.executable, "-m", "potluck", "plan", tools.folder, "--json", "--device", "cpu", *filter(None, more)]
    command += (
        ["--method", job[0], "--batch-size", job[1], "--context", _SEQ_LEN]
        if job
        else ["--draft", "none", "--context", _CONTEXT]
    )
    command += [*["--ram", f"{cap_mib}MiB"] * bool(cap_mib), *["--quant", quant] * bool(quant)]
    return run_json_lines(command, None, "", {"POTLUCK_CACHE": str(WORK / "cache")})[0]


def _result(
    tools: Tools, text: str, cap_mib: int | None, job: tuple[str, int] | None, quant: str | None, tokens: int
) -> Any:
    named = ["--quant", quant] * bool(quant)
    if job:
        return training.train(tools, text, cap_mib, _STEPS, job[1], _SEQ_LEN, "--method", job[0], *named)
    return tools.potluck(_PROMPT, tokens, cap_mib, *named)


def _rate(*setting: Any) -> float:
    result = _result(*setting)
    return training.steady_rate([result]) if "steps" in result else result["decode_tokens_per_s"]
