"""The bodies of Ollama's requests."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, field_validator

from potluck.errors import UsageError
from potluck.server.dialects.dialect import Body, Start, Writer
from potluck.server.dialects.events import Call, Json
from potluck.server.dialects.fields import Closed, TopScores, of_type
from potluck.server.dialects.ollama.options import Options
from potluck.server.dialects.ollama.writers import ChatWriter, GenerateWriter
from potluck.server.dialects.query import Message, Query, tool
from potluck.server.dialects.turns import split_prefill

_BARE_TEMPLATES = ("{{ .Prompt }}", "{{.Prompt}}")  # a common way to ask for a raw prompt


def _as_schema(value: Any) -> Any:
    if isinstance(value, str) and value != "json":
        raise ValueError('it must be "json" or a JSON schema')
    return {"type": "object"} if value == "json" else value


def _as_effort(think: Any) -> Any:
    if isinstance(think, bool):
        return "medium" if think else "none"
    return think


class _Body(Closed, Body):
    ignored: ClassVar[tuple[str, ...]] = ("model", "keep_alive", "truncate", "shift")
    neutral = {"format": ("",), "images": ([],)}

    options: Options = Options()
    format: Annotated[dict[str, Any], BeforeValidator(_as_schema)] | None = None
    think: Annotated[str, BeforeValidator(_as_effort)] | None = None
    stream: bool = True
    logprobs: bool = False
    top_logprobs: TopScores = 0

    def _query(self, *, more: Json | None = None, **prompt: Any) -> Query:
        options = self.options.convert() | {"schema": self.format, "reasoning_effort": self.think} | (more or {})
        top_scores = self.top_logprobs if self.logprobs else None
        return Query(**prompt, options=options, stream=self.stream, top_scores=top_scores)


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    """Front ends leave labels of their own in a message, so an unknown field is passed over."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    @field_validator("images")
    @classmethod
    def _refuse_images(cls, images: list[Any] | None) -> None:
        if images:
            raise ValueError("potluck does not support images")

    def convert(self) -> Message:
        calls = tuple(
            Call(call.id or "", call.function.name, json.dumps(call.function.arguments or {}))
            for call in self.tool_calls or ()
        )
        return Message(self.role, self.content or "", self.thinking or "", calls, self.tool_call_id, self.tool_name)


class _Signature(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    function: _Signature


class ChatBody(_Body):
    ignored = (*_Body.ignored, "metadata", "num_predict", "system")  # Open WebUI adds these, which Ollama does not read

    messages: list[_Message] = []
    tools: list[Annotated[_Tool, of_type("function")]] = []

    def query(self) -> Query:
        messages, prefill = split_prefill([message.convert() for message in self.messages])
        tools = [tool(one.function.name, one.function.description, one.function.parameters) for one in self.tools]
        return self._query(messages=messages, prefill=prefill, more={"tools": tools})

    def writer(self, start: Start) -> Writer:
        return ChatWriter(start)


class GenerateBody(_Body):
    neutral = {**_Body.neutral, "suffix": ("",), "template": ("",), "context": ([],)}

    prompt: str = ""
    system: str = ""
    raw: bool = False
    template: str | None = None

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if template not in _BARE_TEMPLATES:
            raise ValueError("potluck does not read Go's templates. Write the whole prompt, and set raw")
        return template

    def query(self) -> Query:
        if not self.prompt:
            return self._query()
        if not self._is_raw():
            system = [Message("system", self.system)] if self.system else []
            return self._query(messages=[*system, Message("user", self.prompt)])
        if self.system:
            raise UsageError("system: this prompt goes through no chat template, so there is no place for it.")
        return self._query(texts=[self.prompt])

    def writer(self, start: Start) -> Writer:
        return GenerateWriter(start)

    def _is_raw(self) -> bool:
        return self.raw or self.template is not None


class RawGenerateBody(GenerateBody):
    """For a model with no chat template."""

    def _is_raw(self) -> bool:
        return True
