"""The tools of a response, and the choice among them. Chat templates have no namespaces, so those are flattened."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator

from potluck.errors import UsageError
from potluck.options import NamedTool, ToolChoice
from potluck.server.dialects.events import Json
from potluck.server.dialects.fields import Closed, of_type
from potluck.server.dialects.query import tool

# Codex sends this by default. It may search only the server's own copy of the web, and this server has none.
_OFFLINE_SEARCH = {"type": "web_search", "external_web_access": False}


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a function."""
    return f"{namespace}__{name}" if namespace else name


class _Function(Closed):
    ignored = ("output_schema",)
    neutral = {"defer_loading": (False,), "allowed_callers": (["direct"],), "async": (False,)}

    type: Literal["function"]
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Namespace(Closed):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[_Function, of_type("function")]]


def _without_offline_search(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    return [one for one in tools if not (isinstance(one, dict) and one | _OFFLINE_SEARCH == one)]


_Tool = Annotated[_Function | _Namespace, Discriminator("type"), of_type("function", "namespace")]
Tools = Annotated[list[_Tool], BeforeValidator(_without_offline_search)]


def flatten(tools: Sequence[_Tool]) -> Iterator[Json]:
    """The tools for a chat template. A namespace's description goes with its first function."""
    for one in tools:
        if isinstance(one, _Function):
            yield tool(one.name, one.description, one.parameters, one.strict)
            continue
        for index, member in enumerate(one.tools):
            description = member.description if index else f"{one.description}\n{member.description}".strip()
            yield tool(qualified(one.name, member.name), description, member.parameters, member.strict)


def namespaced(tools: Sequence[_Tool]) -> dict[str, Json]:
    """For each flattened name, the fields of a call that the client knows it by."""
    return {
        qualified(one.name, member.name): {"namespace": one.name, "name": member.name}
        for one in tools
        if isinstance(one, _Namespace)
        for member in one.tools
    }


class _Named(Closed):
    type: Literal["function"]
    name: str
    namespace: str | None = None

    def convert(self) -> ToolChoice:
        return NamedTool(qualified(self.namespace, self.name))


class _Mode(Closed):
    """A mode, and the functions that it is limited to, if it is."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Annotated[_Named, of_type("function")]] | None = None

    def convert(self) -> ToolChoice:
        return self.mode


Choice = Annotated[
    _Named | _Mode,
    Discriminator("type"),
    of_type("function", "allowed_tools"),
    BeforeValidator(lambda choice: {"type": "allowed_tools", "mode": choice} if isinstance(choice, str) else choice),
]
AUTO = _Mode(type="allowed_tools")


def allowed(tools: Sequence[_Tool], choice: Choice) -> list[Json]:
    """The flattened tools that the choice leaves."""
    if isinstance(choice, _Named) or choice.tools is None:
        return list(flatten(tools))
    names = {qualified(one.namespace, one.name) for one in choice.tools}
    kept = [one for one in flatten(tools) if one["function"]["name"] in names]
    if unknown := names - {one["function"]["name"] for one in kept}:
        raise UsageError(f"tool_choice: {min(unknown)[:100]!r} is not among the tools.")
    return kept


def echo_choice(choice: Choice) -> Json | str:
    if isinstance(choice, _Mode) and choice.tools is None:
        return choice.mode
    return choice.model_dump(exclude_none=True)
