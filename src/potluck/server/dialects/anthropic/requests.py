"""The bodies of Anthropic's requests."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from potluck.errors import UsageError
from potluck.options import NamedTool, ToolChoice
from potluck.server.dialects.anthropic.messages import Effort, Texts, Turn, convert_turns, last_effort, system_messages
from potluck.server.dialects.anthropic.writers import Display, MessageWriter
from potluck.server.dialects.dialect import Body, Start, Writer
from potluck.server.dialects.events import Json
from potluck.server.dialects.fields import Closed, Stops, of_type
from potluck.server.dialects.query import Message, Query, tool
from potluck.server.dialects.turns import join_turns, split_prefill

_MEDIUM_BUDGET_TOKENS, _HIGH_BUDGET_TOKENS = 4096, 16384


class _Tool(Closed):
    ignored = ("type", "cache_control", "eager_input_streaming")
    neutral = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = []
    strict: bool = False

    def convert(self) -> Json:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        return tool(self.name, "\n".join([self.description or "", *examples]), self.input_schema, self.strict)


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type 'tool' needs a name")
        return self

    def convert(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class _Thinking(Closed):
    ignored = ("block_binding",)

    type: Literal["disabled", "enabled", "adaptive"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @property
    def effort(self) -> Effort:
        """Open models take an effort, and no budget."""
        budget = self.budget_tokens or _MEDIUM_BUDGET_TOKENS
        if budget < _MEDIUM_BUDGET_TOKENS:
            return "low"
        return "medium" if budget < _HIGH_BUDGET_TOKENS else "high"

    @property
    def shown(self) -> Display:
        if self.type == "disabled":
            return "nothing"
        return "signature" if self.display == "omitted" else "text"


class _Format(Closed):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Closed):
    effort: Effort | None = None
    format: _Format | None = None


class _Keep(Closed):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: Annotated[int, Field(ge=1)] = 1


class _ClearThinking(Closed):
    ignored = ("type",)

    keep: Annotated[_Keep, BeforeValidator(lambda keep: {"type": keep} if isinstance(keep, str) else keep)] = _Keep()

    def apply(self, messages: Sequence[Message]) -> Sequence[Message]:
        """An assistant's turn lasts from one message of the user's to the next, with all its calls."""
        if self.keep.type == "all":
            return messages
        starts = [index for index, message in enumerate(messages[:-1]) if message.role == "user"]
        first_kept = min(starts[-self.keep.value :], default=0)
        return [*(replace(message, reasoning="") for message in messages[:first_kept]), *messages[first_kept:]]


class _ContextManagement(Closed):
    edits: Annotated[list[Annotated[_ClearThinking, of_type("clear_thinking_20251015")]], Field(max_length=1)] = []


class CountBody(Closed, Body):
    ignored = (
        *("model", "metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes", "anthropic_version"),
        "safeguards",  # Claude Code asks for a review of each call, and makes its own if a reply has none
    )
    neutral = {"mcp_servers": ([],), "resumption": ({"type": "disabled"},)}

    messages: Annotated[list[Turn], Field(min_length=1)]
    system: Texts = []
    tools: list[Annotated[_Tool, of_type("custom")]] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: Annotated[_Thinking, of_type("disabled", "enabled", "adaptive")] = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of `output_config.format`
    context_management: _ContextManagement = _ContextManagement()
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False

    def query(self) -> Query:
        turns = convert_turns(self.messages)
        if not turns:
            raise UsageError("messages: there is no content in them.")
        messages, prefill = split_prefill(join_turns(system_messages(self.system) + turns))
        for edit in self.context_management.edits:
            messages = edit.apply(messages)
        output_format = self.output_config.format or self.output_format
        options = {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": self.stop_sequences or None,
            "tools": [one.convert() for one in self.tools],
            "tool_choice": self.tool_choice.convert(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "schema": output_format.json_schema if output_format else None,
            "reasoning_effort": self._effort(),
        }
        return Query(messages, options=options, stream=self.stream, prefill=prefill)

    def writer(self, start: Start) -> Writer:
        return MessageWriter(start, self.thinking.shown, self.max_tokens or 0)

    def _effort(self) -> str:
        if self.thinking.type == "disabled":
            return "none"
        return last_effort(self.messages) or self.output_config.effort or self.thinking.effort


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0)]
