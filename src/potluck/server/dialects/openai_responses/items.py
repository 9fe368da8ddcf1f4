"""The items of a response's input. Their ids, statuses and phases are labels."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Discriminator, Field

from potluck.server.dialects.events import Call
from potluck.server.dialects.fields import of_type, text_as
from potluck.server.dialects.openai_responses.tools import qualified
from potluck.server.dialects.query import Message


class _Text(BaseModel):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Texts = Annotated[
    list[Annotated[_Text, of_type("input_text", "output_text", "text", "refusal")]], text_as("input_text")
]


def _joined(parts: list[_Text]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts

    def convert(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, _joined(self.content))


class _Reasoning(BaseModel):
    """potluck never encrypts reasoning, and this model could not read another server's."""

    type: Literal["reasoning"]
    content: list[_Text] | None = None
    summary: list[_Text] | None = None

    def convert(self) -> Message:
        return Message("assistant", reasoning=_joined(self.content or self.summary or []))


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def convert(self) -> Message:
        return Message("assistant", calls=[Call(self.call_id, qualified(self.namespace, self.name), self.arguments)])


class _CallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: _Texts

    def convert(self) -> Message:
        name = self.name and qualified(self.namespace, self.name)
        return Message("tool", _joined(self.output), call_id=self.call_id, name=name)


def _listed(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    Discriminator("type"),
    of_type("message", "reasoning", "function_call", "function_call_output", default="message"),
]
Input = Annotated[list[_Item], BeforeValidator(_listed)]
