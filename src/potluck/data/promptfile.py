"""A file of prompts: plain text with one a line, or rows in any format that a dataset may have."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from potluck.data.columns import prompt_columns, prompt_meanings, prompt_of
from potluck.data.records import Contents, open_contents
from potluck.data.rows import Reading, Row, attempt
from potluck.data.text import lines
from potluck.errors import UsageError

MAX_PROMPT_CHARACTERS = 2_000_000


@contextmanager
def open_prompts(path: Path, warn: Callable[[str], None], columns: Mapping[str, str]) -> Iterator[Iterator[Row]]:
    """For each row that is not blank, its place and its prompt, or the UsageError that says what is wrong with it."""
    given = prompt_meanings(columns)
    reading = Reading(lambda names: prompt_columns(names, given).values(), warn, MAX_PROMPT_CHARACTERS)
    with open_contents(path, reading) as contents:
        prompts = _from_lines(contents, reading) if contents.text else _from_rows(contents, given)
        first = list(itertools.islice(prompts, 1))
        if not first:
            raise UsageError(f"{path} has no prompts.")
        yield itertools.chain(first, _until_damage(prompts))


def _until_damage(prompts: Iterator[Row]) -> Iterator[Row]:
    """The prompts, with damage to the file as a last bad row, so that those before it are still answered."""
    try:
        yield from prompts
    except UsageError as error:
        yield "the rest", error


def _from_lines(contents: Contents, reading: Reading) -> Iterator[Row]:
    assert contents.text
    for number, line in lines(contents.text, str(contents.path), reading.most_characters):
        if number == 1 and isinstance(line, str) and reading.used([line]):
            reading.warn(
                f"the first line of {contents.path}, {line!r}, is taken for a prompt. "
                "If it is a header, give the file a name that ends in .csv."
            )
        yield f"line {number}", line


def _from_rows(contents: Contents, given: Mapping[str, str]) -> Iterator[Row]:
    for place, row in contents.rows or ():
        prompt = attempt(prompt_of, row, given)
        is_refused = isinstance(prompt, UsageError) and not isinstance(row, UsageError)
        if is_refused and contents.is_table and not prompt_columns(row, given):
            raise UsageError(f"{contents.path}: {prompt} For one prompt a line, use a .txt file.")
        yield place, prompt
