"""From tokens to text as they come, without ever showing half a character or the start of a stop string."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    text: str
    is_special: bool = False  # a whole special token, which plain text leaves out


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str],
        before: Sequence[int] = (),
        special: Mapping[int, str] | None = None,
    ) -> None:
        """`before` is the end of the text being continued, which decides whether the first token has a space."""
        self.stop_string: str | None = None  # the one that was found
        self._decode, self._stops, self._special = decode, stops, special or {}
        self._tokens = list(before)  # those whose text is out, for context, and then those whose text is not
        self._known = len(before)
        self._held: list[Piece] = []

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> list[Piece]:
        """The text that is now certain. Nothing more comes once `stopped` is set."""
        self._tokens.append(token)
        if token in self._special and not self._decode([token]):
            return self._release(Piece(self._special[token], is_special=True), final=False)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):
            return []
        self._tokens = self._tokens[self._known :]
        self._known = len(self._tokens)
        return self._release(Piece(text), final=False)

    def finish(self) -> list[Piece]:
        return self._release(Piece(self._new_text()), final=True)

    def _new_text(self) -> str:
        return self._decode(self._tokens)[len(self._decode(self._tokens[: self._known])) :]

    def _release(self, piece: Piece, final: bool) -> list[Piece]:
        if self.stopped:
            return []
        self._held.append(piece)
        text = "".join(map(self._searched, self._held))
        if found := [stop for stop in self._stops if stop in text]:
            self.stop_string = min(found, key=text.index)
            return self._take(text.index(self.stop_string))
        starts = () if final else range(len(text))
        end = next((start for start in starts if any(stop.startswith(text[start:]) for stop in self._stops)), len(text))
        return self._take(end)

    def _searched(self, piece: Piece) -> str:
        """A special token counts only if a stop string has all of it, so that `end` does not stop at `<|end|>`."""
        return "" if piece.is_special and not any(piece.text in stop for stop in self._stops) else piece.text

    def _take(self, characters: int) -> list[Piece]:
        taken = []
        while self._held and len(self._searched(self._held[0])) <= characters:
            taken.append(self._held.pop(0))
            characters -= len(self._searched(taken[-1]))
        if characters and not self._held[0].is_special:
            text = self._held[0].text
            taken.append(Piece(text[:characters]))
            self._held[0] = Piece(text[characters:])
        return taken
