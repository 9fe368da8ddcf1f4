"""A streaming parser of gpt-oss's replies, which are messages that each have a header with a channel."""

import contextlib
import re

from potluck.data.replies.calls import checked_call
from potluck.data.replies.cursor import Cursor, IncompleteError, MismatchError, first_marker
from potluck.data.replies.formats import HARMONY_ENDS
from potluck.data.replies.parts import Content, Part, Reasoning
from potluck.data.replies.reply import Reply

_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", *HARMONY_ENDS)
_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE)
_BREAKS = (*_ENDS, "<|start|>", "<|channel|>")  # a model may begin a message without ending the last
_HEADER = re.compile(r"(?:<\|(?:start|channel|constrain)\|>\s*[\w/]*|to=[^\s<]*|json|code|\s)*+")
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_THINKS = re.compile(r"<\|channel\|>\s*analysis")

Kind = type[Reasoning] | type[Content]


class HarmonyParser:
    def __init__(self, reply: Reply) -> None:
        self._tools = reply.tools
        kinds: dict[str, Kind] = {"reasoning": Reasoning, "content": Content}
        self._kind = kinds.get(reply.phase)  # of the message that is open
        self._last_given: dict[Kind, int] = {}  # the number of the message that each kind last came from
        self._message = 0
        self._held = ""
        self._parts: list[Part] = []

    @property
    def is_reasoning(self) -> bool:
        return self._kind is Reasoning

    def push(self, text: str, is_last: bool = False) -> list[Part]:
        """The parts that are now certain."""
        self._held += text
        with contextlib.suppress(IncompleteError):
            while self._held:
                if self._kind:
                    self._read_body(self._kind, is_last)
                else:
                    self._read_header(Cursor(self._held, is_last))
        parts, self._parts = self._parts, []
        return parts

    def _read_body(self, kind: Kind, is_whole: bool) -> None:
        end = first_marker(self._held, _BREAKS, is_whole)
        self._give(kind, self._held[:end])
        self._held = self._held[end:]
        if not self._held.startswith(_BREAKS):
            raise IncompleteError
        self._kind = None

    def _read_header(self, cursor: Cursor) -> None:
        if any(map(cursor.take, _ENDS)):
            self._held = cursor.rest
            return
        if not any(map(cursor.sees, (*_HEADER_STARTS, "to="))):  # the model has skipped the header
            self._open(Content, self._held)
            return
        end = first_marker(self._held, (_MESSAGE, *_ENDS), is_whole=True)
        header, body = self._held[:end], self._held[end:]
        if not body:
            cursor.wait()
        kind = Reasoning if _THINKS.search(header) else Content
        recipient, framing = _RECIPIENT.search(header), _HEADER.match(header)
        assert framing
        if recipient and recipient[1] not in ("user", "assistant") and body.startswith(_MESSAGE):
            self._read_call(recipient[1], body.removeprefix(_MESSAGE), cursor)
        else:  # the header may have been cut short, or have words in it
            self._open(kind, self._held[framing.end() :].removeprefix(_MESSAGE))

    def _read_call(self, recipient: str, text: str, cursor: Cursor) -> None:
        end = first_marker(text, _ENDS, is_whole=True)
        if end == len(text):
            cursor.wait()
        body = Cursor(text[:end], is_whole=True)
        try:
            call = checked_call(recipient.removeprefix("functions."), body.json(), self._tools)
            if not body.is_at_end():
                raise MismatchError
        except MismatchError:
            self._open(Content, f"to={recipient} {text}")
        else:
            self._parts.append(call)
            self._held = text[end:]

    def _open(self, kind: Kind, text: str) -> None:
        self._kind, self._held = kind, text
        self._message += 1

    def _give(self, kind: Kind, text: str) -> None:
        if text:
            is_another = self._last_given.get(kind, self._message) != self._message
            self._parts.append(kind("\n\n" + text if is_another else text))
            self._last_given[kind] = self._message
