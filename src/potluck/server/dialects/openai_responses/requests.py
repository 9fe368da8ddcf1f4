"""The body of a request for a response."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from potluck.errors import UsageError
from potluck.server.dialects.dialect import Body, Start, Writer
from potluck.server.dialects.fields import Closed, TopScores
from potluck.server.dialects.openai_responses.items import Input
from potluck.server.dialects.openai_responses.tools import AUTO, Choice, Tools, allowed, echo_choice, namespaced
from potluck.server.dialects.openai_responses.writers import ResponseWriter
from potluck.server.dialects.query import Message, Query
from potluck.server.dialects.turns import join_turns

_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class _Format(Closed):
    ignored = ("description", "strict")  # a schema is always enforced, and is not shown to the model

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' needs a schema, and no other type takes one")
        return self

    def convert(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else self.json_schema


class _Text(Closed):
    neutral = {"verbosity": ("medium",)}

    format: _Format = _Format()


class _Reasoning(Closed):
    ignored = ("summary", "generate_summary")  # the reply has the reasoning itself
    neutral = {"context": ("auto", "all_turns"), "mode": ("standard",)}

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class _CacheOptions(Closed):
    ignored = ("mode", "ttl", "comparison_response_id")
    neutral = {"prewarm": (False,)}


class ResponseBody(Closed, Body):
    ignored = (
        *("model", "user", "safety_identifier", "client_metadata", "service_tier", "access_programs", "stream_options"),
        *("store", "storage_routing", "prompt_cache_key", "prompt_cache_retention", "background_options"),
        "truncation",  # a prompt that is too long is refused, never cut
        *("max_tool_calls", "image"),  # these are about hosted tools and images, which are refused
    )
    neutral = {"background": (False,), "context_management": ([],)}

    previous_response_id: None = None
    conversation: None = None
    input: Input = []
    instructions: str | None = None
    tools: Tools = []
    tool_choice: Choice = AUTO
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: TopScores = 0
    include: list[str] = []
    metadata: _Metadata = {}
    prompt_cache_options: _CacheOptions = _CacheOptions()
    stream: bool = False

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, _: Any) -> None:
        raise ValueError("potluck stores no responses. Send the whole conversation as input")

    def query(self) -> Query:
        if not self.input:
            raise UsageError("input: it cannot be empty.")
        system = [Message("system", self.instructions)] if self.instructions else []
        messages = join_turns(system + [item.convert() for item in self.input])
        options = {
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": allowed(self.tools, self.tool_choice),
            "tool_choice": self.tool_choice.convert(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "schema": self.text.format.convert(),
            "reasoning_effort": self.reasoning.effort,
        }
        wants_scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        top_scores = self.top_logprobs if wants_scores else None
        return Query(messages, options=options, stream=self.stream, top_scores=top_scores)

    def writer(self, start: Start) -> Writer:
        echoed = {"instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "parallel_tool_calls"}
        settings = self.model_dump(include={*echoed, "metadata", "reasoning"})
        settings |= self.model_dump(include={"tools", "text"}, by_alias=True, exclude_none=True)
        settings["tool_choice"] = echo_choice(self.tool_choice)
        try:
            as_json = json.dumps(settings, allow_nan=False)
        except ValueError:
            raise UsageError("tools: a number in them is NaN or infinite, which JSON does not allow.") from None
        return ResponseWriter(start, as_json, namespaced(self.tools))
