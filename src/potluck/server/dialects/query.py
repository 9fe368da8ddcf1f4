"""The one request type, which every dialect's body is converted to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from potluck.server.dialects.events import Call, Json


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""  # an assistant's
    calls: Sequence[Call] = ()  # an assistant's
    call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None  # of the speaker, or of the tool

    def for_template(self) -> Json:
        fields: Json = {"role": self.role, "content": self.content}
        if self.name is not None:
            fields["name"] = self.name
        if self.call_id is not None:
            fields["tool_call_id"] = self.call_id
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if self.calls:
            fields["tool_calls"] = [_call_for_template(call) for call in self.calls]
        return fields


@dataclass(frozen=True)
class Query:
    """A chat to answer, or texts to continue. With neither, nothing runs, and the reply has no events.

    Here `max_tokens` may be 0, which only reads the prompt.
    """

    messages: Sequence[Message] = ()
    texts: Sequence[str | list[int]] = ()  # each skips the chat template, and may be token ids
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of `GenerationOptions`; None is the server's own
    stream: bool = False
    prefill: bool = False  # whether the answer continues the last message, which is the assistant's
    choices: int = 1  # answers for the chat, or for each text
    top_scores: int | None = None  # the alternatives to give with each token's log-probability, if that is wanted
    echo: bool = False  # whether a text, with its own scores, comes before its answer
    default_max_tokens: int | None = None  # if neither the request nor the server gives one


def tool(name: str, description: str | None, parameters: Mapping[str, Any] | None, strict: bool = False) -> Json:
    """An entry of the option `tools`. `parameters` is a JSON schema, which `strict` enforces."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _call_for_template(call: Call) -> Json:
    """Templates take a call's arguments as an object."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
