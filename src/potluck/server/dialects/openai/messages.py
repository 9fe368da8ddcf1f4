"""The messages and tools of a chat, in OpenAI's form."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from potluck.server.dialects.events import Call, Json
from potluck.server.dialects.query import Message

_REFUSED = ("audio", "images", "function_call", "prefix", "partial")  # the last two ask other servers for a prefill


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _from_any_text(cls, part: Any) -> Any:
        match part:
            case {"type": "refusal", "refusal": text}:
                return {"type": "text", "text": text}
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"potluck takes parts of the type 'text', and not {kind[:40]!r}")
        return part


class _Function(BaseModel):
    name: str
    arguments: str = "{}"


class _Call(BaseModel):
    type: Literal["function"] | None = None
    id: str = ""
    function: _Function


class ChatMessage(BaseModel):
    """Other keys are ignored, as clients send a reply back with all that they added to it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as some clients name it
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_parts(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        for key in _REFUSED:
            if message.get(key):
                raise ValueError(f"potluck does not support a message's {key}")
        if isinstance(message.get("content"), str | None):
            text = message.get("content") or message.get("refusal") or ""
            return message | {"content": [{"type": "text", "text": text}]}
        return message

    def convert(self) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role,
            content="\n".join(part.text for part in self.content),
            reasoning=self.reasoning_content or self.reasoning or "",
            calls=[Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()],
            call_id=self.tool_call_id,
            name=self.name,
        )


class _Signature(BaseModel):
    """Its other keys reach the chat template in the order in which they came."""

    model_config = ConfigDict(extra="allow")
    name: str
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        others = self.model_extra or {}
        if not isinstance(others.get("description"), str | None):
            raise ValueError("description must be a string")
        if not isinstance(others.get("parameters"), dict | None):
            raise ValueError("parameters must be a JSON schema")
        return self


class ChatTool(BaseModel):
    type: Literal["function"]
    function: _Signature

    def convert(self) -> Json:
        return self.model_dump(exclude_none=True)
