"""What `plan` has found, in words and a table."""

import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

from potluck.cli.display import command
from potluck.cli.plan.question import Answer, Choice
from potluck.training.options import flag
from potluck.units import format_count, format_duration, format_roughly, format_size, format_speed

_LINKS = {"disk": "the disk", "ram": "RAM", "vram": "VRAM", "pcie": "PCIe", "network": "the network"}
_PLACES = {"vram": "In VRAM", "ram": "In RAM", "disk": "Paged", "pool": "In the pool"}


def command_for(answer: Answer, given: Mapping[str, Any]) -> str:
    """The advised command. `given` are the user's own options, by their names in Python."""
    advised = answer.advised
    model = answer.model if answer.is_real else "MODEL"
    options: dict[str, Any] = {name: value or True for name, value in advised.options.items()}
    if options.get("--draft") in ("auto", "none") and not given.get("draft"):
        del options["--draft"]
    options |= {flag(name): value for name, value in given.items() if value is not None and value is not False}
    if not advised.fits:
        options["--ram"] = _typed(advised.min_ram_bytes)
    words = ["train", model, "--data", "FILE", "--out", "DIR"] if answer.tokens else ["run", model, "Hello"]
    for name, value in options.items():
        values = value if isinstance(value, list) else [value]
        for one in values:
            words += [name] if one is True else [name, str(one)]
    return command("potluck", *words)


def report(answer: Answer, to_type: str) -> str:
    asked = answer.asked
    download = f"Download: {format_roughly(asked.download_bytes)}." if asked.download_bytes else "Nothing to download."
    speed = f"about {format_speed(asked.tokens_per_s)} tokens/s"
    if asked.tokens_per_s <= 0.5 and not answer.tokens:
        speed += f" ({format_duration(1 / asked.tokens_per_s)} a token)"
    speed += f", limited by {_LINKS.get(asked.limited_by, asked.limited_by)}"
    if answer.tokens and asked.seconds:
        speed += f", so {format_count(answer.tokens)} tokens take {format_duration(asked.seconds)}"
    least = f"--ram {_typed(asked.min_ram_bytes)}"
    verdict = f"It fits: {speed}. The smallest budget is {least}."
    if not asked.fits:
        verdict = f"It does not fit. It needs {least}, which would give {speed}."
    size = f"{format_count(answer.parameters)} parameters, {format_roughly(answer.weights_bytes)}"
    opening = [f"{answer.model}: {size}. {download}", f"Hardware: {answer.hardware}.", verdict]
    key = f"* is what your options give. These are estimates, for texts of {answer.context:,} tokens."
    ending = [f"To {'train' if answer.tokens else 'run'} it ({answer.advised.name}):", f"  {to_type}"]
    width = min(110, shutil.get_terminal_size((110, 0)).columns)
    fill = textwrap.TextWrapper(width, break_on_hyphens=False, break_long_words=False).fill
    return "\n".join([*map(fill, opening), "", *_table(answer), "", *map(fill, [key, *answer.notes]), "", *ending])


def _cells(answer: Answer, choice: Choice) -> dict[str, str]:
    """A row of the table, by its columns' titles."""
    cells = {"": f"{'*' if choice == answer.asked else ' '} {choice.name}"}
    cells["Tokens/s"] = format_speed(choice.tokens_per_s)
    if answer.tokens:
        cells["Time"] = format_duration(choice.seconds or 0)
        cells["Least RAM"] = format_size(choice.min_ram_bytes) + ("" if choice.fits else "!")
    else:
        cells["Prompt"] = format_speed(choice.prompt_tokens_per_s or 0)
    cells["Limit"] = choice.limited_by
    for place, title in _PLACES.items():
        if any(one.places.get(place) for one in answer.choices):
            cells[title] = format_roughly(choice.places[place]) if choice.places.get(place) else "-"
    cells["Disk needed"] = format_roughly(choice.disk_bytes) if choice.disk_bytes else "-"
    if answer.tokens:
        cells["Written"] = format_roughly(choice.written_bytes)
    return cells


def _table(answer: Answer) -> list[str]:
    rows = [list(_cells(answer, answer.asked)), *(list(_cells(answer, one).values()) for one in answer.choices)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _typed(size_bytes: int) -> str:
    return format_size(size_bytes).replace(" ", "")
