"""What answers are made of, in no dialect. A whole answer is the sum of the events that would have been streamed."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from potluck.data.replies.parts import Content as Content
from potluck.data.replies.parts import Reasoning as Reasoning

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """A whole call of a tool."""

    id: str
    name: str
    arguments: str  # JSON


Part = Reasoning | Content | Call


@dataclass(frozen=True, slots=True)
class TokenScore:
    text: str
    logprob: float | None  # None only for the first token of an echoed prompt
    top: Sequence[tuple[str, float]] = ()  # the likeliest tokens, best first
    offset: int = 0  # in characters, from the start of the text


@dataclass(frozen=True)
class End:
    """Why an answer ended, and what it took."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None  # the one that ended it, if one did
    prompt_tokens: int  # with the cached ones
    cached_tokens: int
    token_ids: Sequence[int]  # the new ones, with those of reasoning and the end token
    reasoning_tokens: int
    prompt_s: float  # until the first token
    decode_s: float  # from then on


@dataclass(frozen=True)
class Event:
    """What a step added to one answer. It always has a part, a score or an end, and no part's text is empty."""

    choice: int
    parts: Sequence[Part] = ()
    scores: Sequence[TokenScore] = ()
    end: End | None = None

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Content))

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]


def join_events(events: Sequence[Event]) -> Event:
    """One answer's events as one, in which neighbouring pieces of text are joined."""
    parts = _join_parts(part for event in events for part in event.parts)
    scores = [score for event in events for score in event.scores]
    return Event(events[-1].choice, parts, scores, events[-1].end)


def _join_parts(parts: Iterable[Part]) -> list[Part]:
    joined: list[Part] = []
    for kind, run in itertools.groupby(parts, type):
        if kind is Call:
            joined += run
        else:
            joined.append(kind("".join(part.text for part in run if not isinstance(part, Call))))
    return joined
