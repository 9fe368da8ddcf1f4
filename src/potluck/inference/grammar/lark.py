"""Writing a grammar in llguidance's dialect of Lark. Each method gives an expression for use in other rules.

The lexer is greedy and never goes back. So texts are cut into short lexemes, and a free text includes what ends it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY = "/(?s:.*)/"
# One line with fixed separators, as chat templates write it. No space is free, so none is endless and more is forced.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LEXEME = re.compile(r'<[^<>\s]+>|\[[A-Z_/]+\]|"[^"]*"|[,:] |.', re.DOTALL)  # tags are whole, and the rest is as JSON's


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the tokens that stand for no text, by their names."""
        self._special = special
        self._names = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        self._definitions: dict[str, str] = {}
        self._defined: dict[str, str] = {}

    def text(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._definitions}.items())

    def declare(self) -> str:
        """The name of a rule that `define` will give a body, which may refer to it."""
        name = f"rule{len(self._definitions)}"
        self._definitions[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._definitions[name] = body.strip() or '""'

    def rule(self, body: str) -> str:
        if body not in self._defined:
            self._defined[body] = self.declare()
            self.define(self._defined[body], body)
        return self._defined[body]

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(body.strip() or '""' for body in bodies))

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({"x-guidance": _JSON_OPTIONS, **schema}, ensure_ascii=False))

    def literal(self, text: str) -> str:
        """A fixed text, with its special tokens spelt out."""
        words = []
        while text:
            plain, token, text = self._partition(text)
            words += [*map(quote, _LEXEME.findall(plain)), token]
        return " ".join(words).strip()

    def until(self, pattern: str, closing: str) -> str:
        """A text that matches the lexer's `pattern`, and then the fixed text `closing`, which it must not hold."""
        plain, token, rest = self._partition(closing)
        free = f"({pattern}) & {without(closing.strip())}" if closing else pattern
        name = f"TEXT{len(self._definitions)}"
        self._definitions[name] = f"({free}) {quote(plain)}" if plain else free
        return f"{name} {token} {self.literal(rest)}"

    def _partition(self, text: str) -> tuple[str, str, str]:
        """The text before the first special token, that token as an expression, and the rest."""
        found = self._names.search(text)
        if not found:
            return text, "", ""
        return text[: found.start()], f"<[{self._special[found[0]]}]>", text[found.end() :]


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def without(text: str) -> str:
    """A pattern for what does not hold `text`."""
    return f"~({ANY} {quote(text)} {ANY})"


def not_starting(pattern: str) -> str:
    """A pattern for what does not start with `pattern`, spaces aside."""
    return rf"~(/\s*/ {pattern} {ANY})"
