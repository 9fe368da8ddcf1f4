"""The bodies of OpenAI's chat and completions. A field that would change the answer is honoured or refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from potluck.options import NamedTool, ToolChoice
from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Body, Start, Writer
from potluck.server.dialects.events import Json
from potluck.server.dialects.fields import Closed, Stops, TopScores
from potluck.server.dialects.openai.messages import ChatMessage, ChatTool
from potluck.server.dialects.openai.writers import ChatWriter, CompletionWriter, Wanted
from potluck.server.dialects.query import Query

_MOST_CHOICES, _MOST_ANSWERS = 16, 64  # for a prompt, and for all of a request's prompts
_COMPLETION_TOKENS = 16  # OpenAI's default
_IGNORED = {  # they label a request, or are about its speed or its price
    "user",
    "metadata",
    "safety_identifier",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
}
_NEUTRAL: dict[str, list[Any]] = {  # values that ask for nothing, of fields that one route or both refuse
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "functions": [[]],
    "function_call": ["auto", "none"],
}
_SAME_NAME = {  # in `GenerationOptions`
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "ignore_eos",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _prompts(value: Any) -> Any:
    """Checked by hand, as pydantic would make an error for each token of a wrong one."""
    if isinstance(value, str) or _is_token_ids(value):
        return [value]
    if isinstance(value, list) and value and all(isinstance(one, str) or _is_token_ids(one) for one in value):
        return value
    raise ValueError("it must be a text, a list of token ids, or a list of either")


class _JsonSchema(Closed):
    ignored = ("name", "description", "strict")  # a schema is always enforced, and is not shown to the model

    given: Json = Field(default={"type": "object"}, alias="schema")


class _ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    def convert(self) -> Json | None:
        return None if self.type == "text" else (self.json_schema or _JsonSchema()).given


class _Body(Body, Closed):
    ignored = _IGNORED
    neutral = _NEUTRAL

    model: str = ""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[Stops, BeforeValidator(_listed)] | None = None
    ignore_eos: bool | None = None
    response_format: _ResponseFormat | None = None
    parallel_tool_calls: bool = True
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] = {}

    def _options(self) -> Json:
        options = {name: value for name, value in self if name in _SAME_NAME}
        options["seed"] = self.seed and self.seed % (1 << 64)
        options["stop"] = self.stop and [*filter(None, self.stop)]
        options["schema"] = self.response_format and self.response_format.convert()
        if self.top_k == -1:
            options["top_k"] = 0
        return options

    def _wanted(self, scores: bool) -> Wanted:
        return Wanted(self.n, scores, bool(self.stream_options.get("include_usage")))


class CompletionBody(_Body):
    takes_token_ids: ClassVar[bool] = True

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopScores | None = None
    echo: bool = False

    def query(self) -> Query:
        if len(self.prompt) * self.n > _MOST_ANSWERS:
            message = f"a request can have up to {_MOST_ANSWERS} choices, over all its prompts."
            raise ApiError(400, message, param="prompt")
        return Query(
            texts=self.prompt,
            options=self._options(),
            stream=self.stream,
            choices=self.n,
            top_scores=self.logprobs,
            echo=self.echo,
            default_max_tokens=_COMPLETION_TOKENS,
        )

    def writer(self, start: Start) -> Writer:
        return CompletionWriter(start, self._wanted(self.logprobs is not None))


class ChatBody(_Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopScores = 0
    tools: list[ChatTool] = []
    tool_choice: Any = "auto"
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: Json | None = None

    @model_validator(mode="after")
    def _settled(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def query(self) -> Query:
        choice, tools = _choose_tools(self.tool_choice, self.tools)
        return Query(
            messages=[message.convert() for message in self.messages],
            options=self._options() | {"tools": [tool.convert() for tool in tools], "tool_choice": choice},
            stream=self.stream,
            choices=self.n,
            top_scores=self.top_logprobs if self.logprobs else None,
        )

    def writer(self, start: Start) -> Writer:
        return ChatWriter(start, self._wanted(self.logprobs))


def _choose_tools(choice: Any, tools: list[ChatTool]) -> tuple[ToolChoice, list[ChatTool]]:
    """A `tool_choice`, and the tools that the model is shown."""
    match choice:
        case "auto" | "none" | "required":
            return choice, tools
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names = {_offered_name(one, tools) for one in allowed}
            return mode, [tool for tool in tools if tool.function.name in names]
    return NamedTool(_offered_name(choice, tools)), tools


def _offered_name(choice: Any, tools: list[ChatTool]) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if any(tool.function.name == name for tool in tools):
                return name
            reason = f"{name[:100]!r} is not among the tools"
        case _:
            reason = "it must be auto, none, required, a function or allowed_tools"
    raise ApiError(400, f"tool_choice: {reason}.", param="tool_choice")
