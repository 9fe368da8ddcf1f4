"""From tokens to text as they come, without ever showing half a character or the start of a stop string."""

from collections.abc import Callable, Sequence


class Detokenizer:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], before: Sequence[int] = ()
    ) -> None:
        """`before` is the end of the text being continued, which decides whether the first token has a space."""
        self.stop_string: str | None = None  # the one that was found
        self._decode, self._stops = decode, stops
        self._tokens = list(before)  # those whose text is out, for context, and then those whose text is not
        self._known = len(before)
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        """The text that is now certain. Nothing more comes once `stopped` is set."""
        self._tokens.append(token)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._tokens = self._tokens[self._known :]
        self._known = len(self._tokens)
        return self._release(text, final=False)

    def finish(self) -> str:
        return self._release(self._new_text(), final=True)

    def _new_text(self) -> str:
        return self._decode(self._tokens)[len(self._decode(self._tokens[: self._known])) :]

    def _release(self, text: str, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        if found := [stop for stop in self._stops if stop in text]:
            self.stop_string = min(found, key=text.index)
            return text[: text.index(self.stop_string)]
        starts = () if final else range(len(text))
        end = next((start for start in starts if any(stop.startswith(text[start:]) for stop in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]
