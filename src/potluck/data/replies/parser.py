"""A streaming parser of replies in which markers set reasoning and calls apart from the answer.

It drops only markers and the spaces beside them. However the text is cut into pieces, the parts add up to the same.
"""

import contextlib
import re

from potluck.data.replies.calls import read_calls
from potluck.data.replies.cursor import Cursor, IncompleteError, MismatchError, first_marker
from potluck.data.replies.parts import Content, Part, Reasoning
from potluck.data.replies.reply import Reply

_LEADING_SPACE = re.compile(r"\A(?:\s*\n|\s+)")  # but for the first line's indentation


class MarkerParser:
    def __init__(self, reply: Reply) -> None:
        self._format, self._tools, self._calls = reply.format, reply.tools, reply.call_formats
        self._phase = reply.phase if reply.format.reasoning or self._calls else "content"
        self._held = ""
        self._parts: list[Part] = []
        self._follows_marker = reply.is_reasoning and not reply.continues
        self._closing = reply.format.content.closing if reply.format.content and reply.phase == "content" else ""

    @property
    def is_reasoning(self) -> bool:
        return self._phase == "reasoning"

    def push(self, text: str, is_last: bool = False) -> list[Part]:
        """The parts that are now certain."""
        self._held += text
        steps = {"start": self._start, "reasoning": self._reasoning, "content": self._content}
        with contextlib.suppress(IncompleteError):
            while self._held:
                steps[self._phase](Cursor(self._held, is_last))
        parts, self._parts = self._parts, []
        return parts

    def _start(self, cursor: Cursor) -> None:
        """Reasoning can open only before the answer has begun, so an answer may speak of its marker."""
        reasoning, content = self._format.reasoning, self._format.content
        if reasoning and cursor.take(reasoning.opening):
            self._phase = "reasoning"
            self._pass_marker(cursor)
        elif content and not self._closing and cursor.take(content.opening):
            self._closing = content.closing
            self._pass_marker(cursor)
        elif not self._take_calls(cursor):
            self._phase = "content"
            if self._follows_marker:
                self._held = _LEADING_SPACE.sub("", self._held)

    def _reasoning(self, cursor: Cursor) -> None:
        span = self._format.reasoning
        assert span
        if cursor.take(span.closing):
            self._phase = "start"
            self._pass_marker(cursor)
        elif self._follows_marker and cursor.take(span.opening):  # after the prompt's own
            self._pass_marker(cursor)
        else:
            if self._follows_marker:
                self._held = self._held.lstrip()
            self._give(Reasoning, [span.closing], cursor.is_whole)

    def _content(self, cursor: Cursor) -> None:
        if self._closing and cursor.take(self._closing):
            self._closing = ""
            self._pass_marker(cursor)
        elif self._follows_marker and cursor.is_at_end():
            self._held = ""
        elif not self._take_calls(cursor):
            markers = [self._closing, *(format.trigger for format in self._calls)]
            self._give(Content, [marker for marker in markers if marker], cursor.is_whole)

    def _take_calls(self, cursor: Cursor) -> bool:
        for format in self._calls:
            if format.trigger or self._phase == "start":
                attempt = Cursor(cursor.text, cursor.is_whole)
                with contextlib.suppress(MismatchError):
                    self._parts += read_calls(attempt, format, self._tools)
                    self._pass_marker(attempt)
                    return True
        return False

    def _pass_marker(self, cursor: Cursor) -> None:
        self._held, self._follows_marker = cursor.rest, True

    def _give(self, kind: type[Reasoning] | type[Content], markers: list[str], is_whole: bool) -> None:
        """Give out text up to the spaces before the next marker. What comes first is known to be no marker."""
        text = self._held
        first = len(text) - len(text.lstrip()) + 1
        end = first + first_marker(text[first:], markers, is_whole)
        if markers and text.strip() and (end < len(text) or not is_whole):
            end = len(text[:end].rstrip())
        if text:
            self._parts.append(kind(text[:end]))
        self._held, self._follows_marker = text[end:], False
