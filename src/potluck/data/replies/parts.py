"""The parts of a reply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """A piece of what the model thinks before it answers."""

    text: str


@dataclass(frozen=True)
class Content:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call of a tool that was offered."""

    name: str
    arguments: str  # a JSON object


Part = Reasoning | Content | ToolCall
