"""The messages of Anthropic's requests, and their content blocks."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Discriminator, model_validator

from potluck.server.dialects.anthropic.signatures import hidden_reasoning
from potluck.server.dialects.events import Call
from potluck.server.dialects.fields import Closed, of_type, text_as
from potluck.server.dialects.query import Message

Effort = Literal["low", "medium", "high", "xhigh", "max"]
# Claude Code opens its system prompt with this label. It differs in each request, so no prefix would ever be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Text(BaseModel):
    type: Literal["text"]
    text: str


Texts = Annotated[list[Annotated[_Text, of_type("text")]], text_as("text")]


class _PlainSource(BaseModel):
    data: str


class _Document(Closed):
    ignored = ("cache_control",)
    neutral = {"citations": ({"enabled": False},)}

    type: Literal["document"]
    source: Annotated[_PlainSource, of_type("text")]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _reveal(self) -> Self:
        try:
            self.thinking = self.thinking or hidden_reasoning(self.signature)
        except ValueError:
            raise ValueError("its signature is damaged") from None
        return self


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


_Readable = Annotated[_Text | _Document, Discriminator("type"), of_type("text", "document")]


class _ToolResult(Closed):
    ignored = ("cache_control",)

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Readable], text_as("text")] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def convert(self) -> Message:
        """Chat templates have no mark for a failure, so the text says it."""
        text = "\n".join(block.text for block in self.content)
        has_failed = self.is_error or self.status == "failed"
        return Message("tool", f"Error: {text}" if has_failed else text, call_id=self.tool_use_id)


class _User(BaseModel):
    role: Literal["user"]
    content: Annotated[
        list[
            Annotated[
                _Text | _Document | _ToolResult, Discriminator("type"), of_type("text", "document", "tool_result")
            ]
        ],
        text_as("text"),
    ]

    def convert(self) -> list[Message]:
        """Results come first, as templates want them straight after their calls."""
        results = [block.convert() for block in self.content if isinstance(block, _ToolResult)]
        return results + [Message("user", block.text) for block in self.content if not isinstance(block, _ToolResult)]


_Said = Annotated[
    _Text | _Thinking | _ToolUse, Discriminator("type"), of_type("text", "thinking", "redacted_thinking", "tool_use")
]


class _Assistant(BaseModel):
    role: Literal["assistant"]
    content: Annotated[list[_Said], text_as("text")]

    def convert(self) -> list[Message]:
        text = "".join(block.text for block in self.content if isinstance(block, _Text))
        reasoning = "".join(block.thinking for block in self.content if isinstance(block, _Thinking))
        uses = [block for block in self.content if isinstance(block, _ToolUse)]
        return [Message("assistant", text, reasoning, [Call(use.id, use.name, json.dumps(use.input)) for use in uses])]


class _TurnConfig(Closed):
    effort: Effort | None = None


class _System(Closed):
    role: Literal["system"]
    content: Texts = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _TurnConfig = _TurnConfig()

    def convert(self) -> list[Message]:
        return system_messages(self.content)


Turn = Annotated[_User | _Assistant | _System, Discriminator("role")]


def system_messages(blocks: Sequence[_Text]) -> list[Message]:
    texts = (_BILLING_LINE.sub("", block.text) for block in blocks)
    return [Message("system", text) for text in texts if text]


def convert_turns(turns: Sequence[Turn]) -> list[Message]:
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages = []
    for index, turn in enumerate(turns):
        is_cleared = isinstance(turn, _System) and turn.clear_at == "next_user_message" and index < last_user
        if not is_cleared:
            messages += turn.convert()
    return messages


def last_effort(turns: Sequence[Turn]) -> Effort | None:
    """The effort that a system message among the turns has set."""
    efforts = (turn.output_config.effort for turn in reversed(turns) if isinstance(turn, _System))
    return next(filter(None, efforts), None)
