"""Cutting a long text where its tokens do not change, so that it can be tokenised in little memory."""

import itertools
import re
from collections.abc import Callable, Iterator

Tokenize = Callable[[str], list[int]]
_CANDIDATES = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\n)(?=[^\W\d_])")  # between words, and before a line's first
_NEAR_CHARACTERS = 256  # more than any token has
_TRIES = 8


def cut_text(text: str, tokenize: Tokenize, size: int) -> Iterator[tuple[str, str]]:
    """Pieces of about `size` characters, or longer if the tokenizer allows no cut. Each follows the text before it.

    A piece's tokens are those that it adds to the tokens of that text.
    """
    start = 0
    while start < len(text):
        cuts = (_cut_after(text, place, size, tokenize) for place in range(start + size, len(text), size))
        stop = next(filter(None, cuts), len(text))
        yield _before(text, start), text[start:stop]
        start = stop


def _cut_after(text: str, place: int, size: int, tokenize: Tokenize) -> int | None:
    for match in itertools.islice(_CANDIDATES.finditer(text, place, place + size), _TRIES):
        cut = match.start()
        alone = tokenize(_before(text, cut))
        followed = tokenize(_before(text, cut) + text[cut : cut + _NEAR_CHARACTERS])
        if followed[: len(alone)] == alone:
            return cut
    return None


def _before(text: str, cut: int) -> str:
    return text[max(0, cut - _NEAR_CHARACTERS) : cut]
