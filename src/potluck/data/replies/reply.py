"""What is known about a reply before it is written."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from potluck.data.replies.calls import Schemas
from potluck.data.replies.formats import HARMONY, HARMONY_ENDS, CallFormat, ReplyFormat, accepted_calls

Phase = Literal["start", "reasoning", "content"]


@dataclass(frozen=True)
class Reply:
    """The default is plain text."""

    format: ReplyFormat = field(default_factory=ReplyFormat)
    tools: Schemas = field(default_factory=dict)  # those that may be called
    phase: Phase = "start"  # where the prompt has left it
    continues: bool = False  # whether it carries on words that are in the prompt
    special: Mapping[int, str] = field(default_factory=dict)  # the tokens that decoding leaves out, spelt out

    @property
    def is_reasoning(self) -> bool:
        """Whether the prompt has opened the reasoning."""
        return self.phase == "reasoning"

    @property
    def call_formats(self) -> list[CallFormat]:
        return accepted_calls(self.format.calls) if self.tools and self.format.calls else []

    def is_marker(self, special: str) -> bool:
        """Whether a special token means something in this reply's format."""
        spans = [self.format.reasoning, self.format.content]
        calls = [HARMONY.calls] if self.format == HARMONY else self.call_formats
        texts = [*_texts(tuple(astuple(one) for one in (*spans, *calls) if one))]
        return any(special in text for text in texts) or (self.format == HARMONY and special in HARMONY_ENDS)

    @property
    def hides_reasoning_markers(self) -> bool:
        """Whether decoding alone would run the reasoning into the answer."""
        reasoning = self.format.reasoning
        return bool(reasoning and any(reasoning.closing.startswith(text) for text in self.special.values()))


def _texts(fields: tuple[Any, ...]) -> Iterator[str]:
    for one in fields:
        if isinstance(one, tuple):
            yield from _texts(one)
        elif isinstance(one, str):
            yield one
