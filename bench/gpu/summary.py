"""The report: each speed beside its physical limit and its target. A figure that a part did not reach is a dash."""

import math
from collections import defaultdict
from collections.abc import Mapping

from bench.gpu.running import Outcome
from bench.report import against, at_most, table_text

TITLES = {
    "q4": "8B Q4_K_M, resident",
    "bf16": "8B bf16, resident",
    "streamed": "8B bf16, --vram 6GiB",
    "accelerate": "  accelerate",
    "split": "30B-A3B Q4_K_M, --vram 11GiB --ram 24GiB",
    "lora": "8B LoRA on int4, --vram 6GiB",
    "peft": "  peft, bf16, no cap",
}
_GIB = 2**30
Figures = Mapping[str, Mapping]  # by part


def tables(outcomes: Mapping[str, Outcome]) -> str:
    figures: Figures = defaultdict(lambda: defaultdict(lambda: math.nan))
    for name, outcome in outcomes.items():
        figures[name].update(outcome.figures)
    parts = [[name, f"{one.seconds:.0f} s", _verdict(name, one)] for name, one in outcomes.items()]
    sections = [
        table_text("Parts", ["Part", "Time", "Outcome"], parts),
        _machine(figures["rates"]),
        table_text("Speed", ["Row", "Tokens/s", "Limit", "Against the target"], _speeds(figures)),
        table_text("Memory, in GiB", ["Row", "Peak VRAM", "Its context", "Peak RAM", "Weights"], _memory(figures)),
        table_text(
            "Logits' error against float32, on two layers. The target is stock bf16's",
            ["Row", "Prompt, median", "Decoding, median", "Worst token", "Weights"],
            _errors(figures),
        ),
    ]
    return "\n\n".join(sections)


def details(outcomes: Mapping[str, Outcome]) -> str:
    """Profiles, the doctor's report, and the end of the output of what failed."""
    blocks = {f"Profile of {name}": one.figures.get("profile") for name, one in outcomes.items()}
    for name, one in outcomes.items():
        if one.problem or name == "doctor":
            blocks[f"Output of {name}"] = one.log[-6000:].strip()
    return "\n\n".join(f"{title}\n\n```\n{text}\n```" for title, text in blocks.items() if text)


def _verdict(name: str, outcome: Outcome) -> str:
    last_line = outcome.log.strip().rpartition("\n")[2][:100].replace("|", "/")
    if outcome.problem:
        return f"FAILED, {outcome.problem}: {last_line}"
    return last_line if name == "tests" else "done"


def _machine(rates: Mapping) -> str:
    if "flops" not in rates:
        return "The machine's rates were not measured."
    memory, link, ram = (rates[f"{name}_rate"] / 1e9 for name in ("memory", "link", "ram"))
    return (
        f"{rates['machine']}.\nThe card's memory gives {memory:.0f} GB/s, PCIe {link:.1f} GB/s and RAM {ram:.1f} GB/s. "
        f"The card multiplies bf16 at {rates['flops'] / 1e12:.3g} TFLOP/s."
    )


def _speeds(figures: Figures) -> list[list[str]]:
    rates, speed = figures["rates"], {name: figures[name]["tokens_per_s"] for name in TITLES}
    limit = {name: _decoding_limit(figures[name], rates) for name in ("q4", "bf16")}
    limit["streamed"] = _decoding_limit(figures["streamed"], rates, min(rates["link_rate"], rates["ram_rate"]))
    limit["split"] = _decoding_limit(figures["split"], rates, rates["ram_rate"])
    # A token takes 2 FLOPs a weight each way, and a weight has 2 bytes.
    limit["lora"] = rates["flops"] / (2 * figures["lora"]["token_bytes"])
    limit |= {"accelerate": limit["streamed"], "peft": limit["lora"]}

    def share(name: str, target: float) -> str:
        return _known(speed[name] / limit[name], against(speed[name] / limit[name], target, "{:.0%}") + " of the limit")

    def ratio(name: str, peer: str, target: float) -> str:
        return _known(speed[name] / speed[peer], against(speed[name] / speed[peer], target, "{:.2f}x") + f" {peer}")

    targets = {
        "q4": share("q4", 0.5),
        "bf16": share("bf16", 0.7),
        "streamed": f"{share('streamed', 0.85)}; {ratio('streamed', 'accelerate', 2)}",
        "split": _known(speed["split"], against(speed["split"], 40, "{:.1f}") + " tokens/s"),
        "lora": ratio("lora", "peft", 0.8),
    }
    return [[title, _rate(speed[name]), _rate(limit[name]), targets.get(name, "")] for name, title in TITLES.items()]


def _decoding_limit(sizes: Mapping, rates: Mapping, absent_rate: float = math.inf) -> float:
    """The card reads its own weights while those that are absent from it are read too."""
    card_s = (sizes["token_bytes"] - sizes["absent_bytes"]) / rates["memory_rate"]
    return 1 / max(card_s, sizes["absent_bytes"] / absent_rate)


def _memory(figures: Figures) -> list[list[str]]:
    def peak(own: Mapping, kind: str) -> str:
        size, budget = own[f"peak_{kind}_bytes"] / _GIB, own.get(f"{kind}_bytes")
        return _known(size, at_most(size, budget / _GIB, "{:.2f}") if budget else f"{size:.2f}")

    rows = []
    for name, title in TITLES.items():
        own = figures[name]
        context = _known(own["context_bytes"], f"{own['context_bytes'] / _GIB:.2f}")
        rows.append([title, peak(own, "vram"), context, peak(own, "ram"), _placement(own)])
    return rows


def _errors(figures: Figures) -> list[list[str]]:
    rows = []
    for name in ("q4", "bf16", "streamed", "split"):
        own = figures[f"logits-{name}"]
        errors = own.get("error", {})
        cells = [at_most(error, own["stock_error"][kind], "{:.2g}") for kind, error in errors.items()]
        rows.append([TITLES[name], *(cells or "---"), _placement(own)])
    return rows


def _placement(own: Mapping) -> str:
    places = own.get("placement", {})
    return ", ".join(f"{size / _GIB:.2f} {place.split()[0]}" for place, size in places.items())


def _rate(value: float) -> str:
    return _known(value, f"{value:,.2f}" if value < 100 else f"{value:,.0f}")


def _known(value: float, text: str) -> str:
    return "-" if math.isnan(value) else text
