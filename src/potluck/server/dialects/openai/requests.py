"""The bodies of OpenAI's requests, as far as potluck can honour them. Anything else is refused, never ignored."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MOST_CHOICES = 16
_Stop = Annotated[str, Field(max_length=256)]
_LABELS = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")  # change no answer


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    _neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "functions": ([],),
    }

    model: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=16), BeforeValidator(_listed)] | None = None
    ignore_eos: bool | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] = {}
    parallel_tool_calls: bool = True

    @model_validator(mode="before")
    @classmethod
    def _without_what_is_neutral(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        idle = {key for key, value in body.items() if value is None or value in cls._neutral.get(key, ())}
        return {key: value for key, value in body.items() if key not in idle and key not in _LABELS}

    def settings(self) -> dict[str, Any]:
        """The options that were given, as `GenerationOptions` names them."""
        given = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p", "ignore_eos")}
        given["seed"] = self.seed and self.seed % (1 << 64)
        given["stop"] = self.stop and [*filter(None, self.stop)]
        given["top_k"] = 0 if self.top_k == -1 else self.top_k
        if self.top_p == 0:
            given |= {"top_p": None, "temperature": 0}
        return {name: value for name, value in given.items() if value is not None}


class CompletionBody(_Body):
    prompt: Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES), BeforeValidator(_listed)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] = []
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_parts(cls, message: Any) -> Any:
        if isinstance(message, dict) and isinstance(message.get("content"), str | None):
            return message | {"content": [{"type": "text", "text": message.get("content") or ""}]}
        return message

    def for_template(self) -> dict[str, Any]:
        """The message for a chat template, which takes text as one string, and a call's arguments as an object."""
        fields = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        fields["role"] = "system" if self.role == "developer" else self.role
        fields["content"] = "\n".join(part.text for part in self.content)
        for call in self.tool_calls or ():
            function = {"name": call.function.name, "arguments": _parsed(call)}
            fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return fields


def _parsed(call: _Call) -> Any:
    try:
        return json.loads(call.function.arguments)
    except (ValueError, RecursionError):
        return call.function.arguments


class _Signature(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str
    strict: Literal[False] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Signature


class ChatBody(_Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"

    @model_validator(mode="after")
    def _settled(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        self.tools = self.tools if self.tool_choice == "auto" else []
        return self


Body = ChatBody | CompletionBody
