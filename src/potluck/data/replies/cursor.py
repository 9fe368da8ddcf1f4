"""Reading a text that is still growing. Whatever is decided about it holds for every way in which it may go on."""

import json
import re
from collections.abc import Collection
from typing import Any

_SPACE = re.compile(r"\s*")
_LONGEST_JSON_ATOM = len("\\ud83d\\ude00")  # an error this near the end may be only a cut


class IncompleteError(Exception):
    """More text is needed to decide."""


class MismatchError(Exception):
    """The text is not what was expected, whatever follows."""


class Cursor:
    def __init__(self, text: str, is_whole: bool, at: int = 0) -> None:
        self.text, self.is_whole, self.at = text, is_whole, at

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def is_at_end(self) -> bool:
        """Whether only spaces are left."""
        if self._after_space() < len(self.text):
            return False
        self.wait()
        return True

    def wait(self) -> None:
        if not self.is_whole:
            raise IncompleteError

    def take(self, literal: str) -> bool:
        """Pass `literal` if it is next. Any spaces may stand before it, for its own, and between its tags."""
        start = self.at
        for word in literal.replace("><", "> <").split():
            self.at = self._after_space()
            if not self.text.startswith(word, self.at):
                if word.startswith(self.text[self.at : self.at + len(word)]):
                    self.wait()
                self.at = start
                return False
            self.at += len(word)
        return True

    def sees(self, literal: str) -> bool:
        return Cursor(self.text, self.is_whole, self.at).take(literal)

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise MismatchError

    def one_of(self, words: Collection[str]) -> str:
        """Pass the longest of the words that is next."""
        for word in sorted(words, key=len, reverse=True):
            if self.take(word):
                return word
        raise MismatchError

    def before(self, *markers: str) -> str:
        """Pass and return the text up to the first of the markers."""
        found = re.compile("|".join(map(re.escape, markers))).search(self.text, self.at)
        if not found:
            self.wait()
            raise MismatchError
        start, self.at = self.at, found.start()
        return self.text[start : self.at]

    def json(self) -> Any:
        """Pass a JSON object or list."""
        if not (self.sees("{") or self.sees("[")):
            raise MismatchError
        try:
            value, self.at = json.JSONDecoder().raw_decode(self.text, self._after_space())
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or error.pos >= len(self.text) - _LONGEST_JSON_ATOM:
                self.wait()
            raise MismatchError from error
        except (ValueError, RecursionError) as error:  # too many digits, or too deep
            self.wait()
            raise MismatchError from error
        return value

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.at)
        assert space
        return space.end()


def first_marker(text: str, markers: Collection[str], is_whole: bool) -> int:
    """Where one of the markers starts, or may be starting. It is the text's length if none does."""
    places = [text.find(marker) for marker in markers if marker in text]
    if not is_whole:
        tail = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
        places += [at for at in tail if any(marker.startswith(text[at:]) for marker in markers)]
    return min(places, default=len(text))
