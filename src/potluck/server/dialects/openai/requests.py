"""The bodies of OpenAI's requests, as far as potluck can honour them. Anything else is refused, never ignored."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from potluck.errors import UsageError
from potluck.server.dialects.dialect import Body, Start, Writer
from potluck.server.dialects.events import Call
from potluck.server.dialects.openai.responses import ChatWriter, CompletionWriter, Wanted
from potluck.server.dialects.query import Message, Query

MOST_CHOICES = 16
_COMPLETION_TOKENS = 16  # OpenAI's default
_Stop = Annotated[str, Field(max_length=256)]
_LABELS = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")  # change no answer


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Body(Body):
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

    def _wanted(self, scores: bool) -> Wanted:
        return Wanted(self.n, scores, bool(self.stream_options.get("include_usage")))


class CompletionBody(_Body):
    prompt: Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES), BeforeValidator(_listed)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def query(self) -> Query:
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise UsageError(f"a request can have up to {MOST_CHOICES} choices, over all its prompts.")
        return Query(
            texts=self.prompt,
            options=self.settings(),
            stream=self.stream,
            choices=self.n,
            top_scores=self.logprobs,
            default_max_tokens=_COMPLETION_TOKENS,
        )

    def writer(self, start: Start) -> Writer:
        return CompletionWriter(start, self._wanted(self.logprobs is not None))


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

    def convert(self) -> Message:
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        role = "system" if self.role == "developer" else self.role
        return Message(role, "\n".join(part.text for part in self.content), "", calls, self.tool_call_id, self.name)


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

    def query(self) -> Query:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        return Query(
            messages=[message.convert() for message in self.messages],
            options=self.settings() | {"tools": tools, "parallel_tool_calls": self.parallel_tool_calls},
            stream=self.stream,
            choices=self.n,
            top_scores=self.top_logprobs if self.logprobs else None,
        )

    def writer(self, start: Start) -> Writer:
        return ChatWriter(start, self._wanted(self.logprobs))
