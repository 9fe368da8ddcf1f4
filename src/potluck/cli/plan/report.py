"""What `plan` has found, in words and a table."""

import shutil
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from potluck.cli.display import command
from potluck.cli.plan.question import Answer, Choice
from potluck.training.options import flag
from potluck.units import format_count, format_duration, format_roughly, format_size, format_speed

_LINKS = {
    "disk": "the disk",
    "ram": "RAM",
    "vram": "VRAM",
    "pcie": "PCIe",
    "compute": "compute",
    "network": "the network",
}
_PLACES = {"vram": "In VRAM", "ram": "In RAM", "disk": "Paged", "pool": "In the pool"}


def command_for(answer: Answer, given: Mapping[str, Any]) -> str:
    """`given` are the user's own options, by their names in Python."""
    advised, model = answer.advised, answer.model if answer.is_real else "MODEL"
    options: dict[str, Any] = {name: value or True for name, value in advised.options.items()}
    if options.get("--draft") in ("auto", "none") and not given.get("draft"):
        del options["--draft"]
    options |= {flag(name): value for name, value in given.items() if value is not None and value is not False}
    options |= {} if advised.fits else {"--ram": _typed(advised.min_ram_bytes)}
    words = ["train", model, "--data", "FILE", "--out", "DIR"] if answer.tokens else ["run", model, "Hello"]
    for name, value in options.items():
        for one in value if isinstance(value, list) else [value]:
            words += [name] if one is True else [name, str(one)]
    return command("potluck", *words)


def lines_of(answer: Answer, to_type: str) -> list[str]:
    asked, width = answer.asked, min(110, shutil.get_terminal_size((110, 0)).columns)
    download = f"Download: {format_roughly(asked.download_bytes)}." if asked.download_bytes else "Nothing to download."
    wait = f" ({format_duration(1 / asked.tokens_per_s)} a token)" * (asked.tokens_per_s <= 0.5 and not answer.tokens)
    speed = f"about {format_speed(asked.tokens_per_s)} tokens/s{wait}, limited by {_LINKS[asked.limited_by]}"
    speed += (
        f", so {format_count(answer.tokens)} tokens take {format_duration(asked.seconds)}"
        if answer.tokens and asked.seconds
        else ""
    )
    least = f"--ram {_typed(asked.min_ram_bytes)}"
    verdict = (
        f"It fits: {speed}. The smallest budget is {least}."
        if asked.fits
        else f"It does not fit. It needs {least}, which would give {speed}."
    )
    size = f"{format_count(answer.parameters)} parameters, {format_roughly(answer.weights_bytes)}"
    opening = [
        f"{answer.model}: {size}. {download}",
        f"Hardware: {answer.hardware}.",
        verdict,
    ]
    key = f"* is what your options give. These are estimates, for texts of {answer.context:,} tokens."

    def wrapped(*texts: str) -> list[str]:
        return [
            line
            for text in texts
            for line in textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
        ]

    ending = f"To {'train' if answer.tokens else 'run'} it ({answer.advised.name}):"
    return [*wrapped(*opening), "", *_table(answer), "", *wrapped(key, *answer.notes), "", ending, f"  {to_type}"]


def _table(answer: Answer) -> list[str]:
    columns: dict[str, Callable[[Choice], str]] = {"Tokens/s": lambda one: format_speed(one.tokens_per_s)}
    if answer.tokens:
        columns["Time"] = lambda one: format_duration(one.seconds or 0)
        columns["Least RAM"] = lambda one: format_size(one.min_ram_bytes) + "!" * (not one.fits)
    else:
        columns["Prompt"] = lambda one: format_speed(one.prompt_tokens_per_s or 0)
    columns["Limit"] = lambda one: one.limited_by
    for place, title in _PLACES.items():
        if any(one.places.get(place) for one in answer.choices):
            columns[title] = _size_in(place)
    columns["Disk needed"] = lambda one: format_roughly(one.disk_bytes) if one.disk_bytes else "-"
    if answer.tokens:
        columns["Written"] = lambda one: format_roughly(one.written_bytes)
    rows = [["", *columns]]
    rows += [
        [f"{'*' if one == answer.asked else ' '} {one.name}", *(show(one) for show in columns.values())]
        for one in answer.choices
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _size_in(place: str) -> Callable[[Choice], str]:
    return lambda one: format_roughly(one.places[place]) if one.places.get(place) else "-"


def _typed(size_bytes: int) -> str:
    return format_size(size_bytes).replace(" ", "")
