"""What a request's options demand of the form of its reply."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from potluck.data.replies.formats import HARMONY
from potluck.data.replies.reply import Reply
from potluck.data.schemas import MOST_CHARACTERS, Schema, plain_schema
from potluck.data.templates.history import function_of
from potluck.errors import UsageError
from potluck.options import GenerationOptions, NamedTool

_ANY_OBJECT = {"type": "object"}
_MOST_TOOLS = 256
_MARKUP = frozenset('"\\<>')  # a call has its name as it is, in JSON or among tags


@dataclass(frozen=True)
class Structure:
    """Its schemas are in plain form."""

    schema: Schema | None  # of the content. None is any text
    tools: dict[str, Schema]  # the parameters of those that may be called, by their names
    must_call: bool
    parallel: bool  # whether there may be several calls
    may_reason: bool

    @property
    def name(self) -> str:
        """For errors."""
        if not self.tools:
            return "the schema"
        return "a tool's schema" if self.schema is None else "the schema or a tool's"


def structure_of(options: GenerationOptions, reply: Reply, cue: str) -> Structure | None:
    """None if the reply is free. `cue` is the end of the prompt."""
    choice, calls = options.tool_choice, reply.format.calls
    functions = {} if choice == "none" else {one["name"]: one for one in map(function_of, options.tools)}
    must_call = choice not in ("auto", "none")
    if isinstance(choice, NamedTool):
        if choice.name not in functions:
            raise UsageError(f"tool_choice names {choice.name!r}, which is not one of the tools.")
        functions = {choice.name: functions[choice.name]}
    if must_call and not functions:
        raise UsageError("tool_choice is required, and there are no tools.")
    held = {name for name, function in functions.items() if must_call or function.get("strict")}
    is_limited = bool(functions and calls and calls.parallel and not options.parallel_tool_calls)
    if options.schema is None and not held and not is_limited:
        return None

    if functions and not calls:
        raise UsageError("this model's way of calling tools is not known, so calls cannot be enforced.")
    for name in functions:
        if not (name.strip() and name.isprintable() and _MARKUP.isdisjoint(name)):
            raise UsageError(f"the name {name[:80]!r} cannot be written in a call. Give the tool a plain name.")
    if options.ignore_eos:
        raise UsageError("structured output ends with an end token, so it cannot be used with ignore-eos.")
    if options.prefill and reply.phase != "start":
        raise UsageError("structured output cannot continue a last assistant message. Leave that out.")
    tools = {name: _parameters(function) if name in held else _ANY_OBJECT for name, function in functions.items()}
    if len(tools) > _MOST_TOOLS or len(json.dumps(tools, ensure_ascii=False)) > MOST_CHARACTERS:
        raise UsageError(f"the limits for enforced calls are {_MOST_TOOLS} tools and {MOST_CHARACTERS:,} characters.")
    schema = None if options.schema is None else plain_schema(options.schema, "the schema")
    parallel = options.parallel_tool_calls and not isinstance(choice, NamedTool)
    return Structure(None if must_call else schema, tools, must_call, parallel, _may_reason(reply, cue))


def _may_reason(reply: Reply, cue: str) -> bool:
    """Templates turn thinking off by closing it in the prompt. A model that wants prose might then open it again."""
    span = reply.format.reasoning
    if not span or reply.phase == "content":
        return False
    return reply.format == HARMONY or not cue.rstrip().endswith(span.closing)


def _parameters(function: Mapping[str, Any]) -> Schema:
    name = f"the schema of the tool {function['name']!r}"
    parameters = function.get("parameters") or {"properties": {}}
    schema = plain_schema(parameters, name)
    if schema.get("type", "object") != "object":
        raise UsageError(f"{name} must have the type object.")
    if schema.keys() <= {"type", "properties", "required"} and schema.get("properties") == {}:
        schema["additionalProperties"] = bool(schema.get("required"))
    return schema if schema.keys() - {"$defs"} in ({"$ref"}, {"anyOf"}) else _ANY_OBJECT | schema
