"""`potluck run --prompts`: answer a file of prompts, and write each result as it comes."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from potluck.cli.display import note, show_result
from potluck.data.rows import Row
from potluck.errors import UsageError
from potluck.units import format_size

if TYPE_CHECKING:
    from potluck.api import Model, Request


class Batch:
    def __init__(self, prompts: Iterator[Row], path: Path) -> None:
        first = list(itertools.islice(prompts, 2))
        self.several = len(first) > 1
        self._path, self._prompts = path, itertools.chain(first, prompts)
        self._failures = 0

    def answer(self, model: "Model", make_request: Callable[[Any], "Request"], as_json: bool) -> None:
        start, answers, tokens, peak_bytes = time.perf_counter(), 0, 0, 0
        for index, completion in model._completions(self._requests(make_request, as_json)):
            show_result(index, completion, as_json)
            answers, tokens, peak_bytes = answers + 1, tokens + len(completion.token_ids), completion.peak_ram_bytes
        if answers:
            rate = tokens / (time.perf_counter() - start)
            note(f"{tokens} tokens at {rate:.3g} tokens/s, prompts included. Peak RAM: {format_size(peak_bytes)}.")
        if self._failures:
            raise UsageError(
                f"{self._failures} of the {answers + self._failures} prompts could not be used; see above."
            )

    def _requests(self, make_request: Callable[[Any], "Request"], as_json: bool) -> Iterator[tuple[int, "Request"]]:
        for index, (place, prompt) in enumerate(self._prompts):
            try:
                if isinstance(prompt, UsageError):
                    raise prompt
                yield index, make_request(prompt)
            except UsageError as error:
                self._failures += 1
                show_result(index, f"{place} of {self._path}: {error}", as_json)
