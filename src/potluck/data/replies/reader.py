"""From a reply's tokens to its text and its parts, as they come."""

from collections.abc import Callable, Sequence
from functools import cache

from potluck.data.detokenizer import Detokenizer, Piece
from potluck.data.replies.formats import HARMONY
from potluck.data.replies.harmony import HarmonyParser
from potluck.data.replies.parser import MarkerParser
from potluck.data.replies.parts import Content, Part, Reasoning, ToolCall
from potluck.data.replies.reply import Reply


def parser_for(reply: Reply) -> MarkerParser | HarmonyParser:
    return HarmonyParser(reply) if reply.format == HARMONY else MarkerParser(reply)


class ReplyReader:
    """Its text is the tokens decoded without the special ones. If that would run reasoning and answer together, it
    is the answer alone."""

    def __init__(
        self, reply: Reply, decode: Callable[[Sequence[int]], str], stops: Sequence[str], before: Sequence[int]
    ) -> None:
        self.detokenizer = Detokenizer(decode, stops, before, reply.special)
        self.text = self.reasoning = self.content = ""
        self.calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        self._parser, self._is_marker = parser_for(reply), cache(reply.is_marker)
        self._text_is_content = reply.hides_reasoning_markers
        self._new_parts: list[Part] = []
        self._taken = 0  # characters of the text

    def push(self, token: int) -> None:
        was_reasoning = self._parser.is_reasoning
        self._parse(self.detokenizer.push(token), is_last=False)
        if was_reasoning or self._parser.is_reasoning:
            self.reasoning_tokens += 1

    def finish(self) -> None:
        self._parse(self.detokenizer.finish(), is_last=True)

    def take_new(self) -> tuple[str, list[Part]]:
        text, parts = self.text[self._taken :], self._new_parts
        self._taken, self._new_parts = len(self.text), []
        return text, parts

    def _parse(self, pieces: list[Piece], is_last: bool) -> None:
        marked = "".join(text for text, is_special in pieces if not is_special or self._is_marker(text))
        for part in self._parser.push(marked, is_last):
            self._new_parts.append(part)
            match part:
                case Reasoning(text):
                    self.reasoning += text
                case Content(text):
                    self.content += text
                case ToolCall():
                    self.calls.append(part)
        if self._text_is_content:
            self.text = self.content
        else:
            self.text += "".join(text for text, is_special in pieces if not is_special)
