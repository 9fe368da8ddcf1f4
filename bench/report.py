"""Tables in Markdown, ready for the docs, and notes on the way to them."""

import sys
from collections.abc import Sequence


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{table_text(title, header, rows)}", flush=True)


def table_text(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[column]) for row in [header, *rows]) for column in range(len(header))]
    lines = [
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in [header, ["-" * width for width in widths], *rows]
    ]
    return "\n".join([title, "", *lines])


def cap_name(cap_mib: int | None) -> str:
    return f"{cap_mib} MiB" if cap_mib else "no cap"


def against(value: float, target: float, form: str) -> str:
    """A figure beside the least that it should be."""
    return f"{form.format(value)} (target {form.format(target)}{'' if value >= target else ', MISSED'})"


def at_most(value: float, target: float, form: str) -> str:
    return f"{form.format(value)} (target at most {form.format(target)}{'' if value <= target else ', MISSED'})"


def peak(runs: Sequence[dict], cap_mib: int | None) -> str:
    size = max(run["peak_ram_bytes"] for run in runs)
    return f"{size / 2**20:.0f} MiB" + (", OVER" if cap_mib and size > cap_mib << 20 else "")
