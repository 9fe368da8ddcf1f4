"""Makes a chat's turns from messages that a dialect gives in pieces."""

import itertools
from collections.abc import Iterable, Sequence

from potluck.server.dialects.query import Message


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message, unless they are tools' results."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        pieces = list(group)
        if role == "tool":
            turns += pieces
        else:
            content = "\n".join(piece.content for piece in pieces if piece.content)
            reasoning = "\n".join(piece.reasoning for piece in pieces if piece.reasoning)
            calls = tuple(call for piece in pieces for call in piece.calls)
            turns.append(Message(role, content, reasoning, calls))
    return turns


def split_prefill(messages: Sequence[Message]) -> tuple[Sequence[Message], bool]:
    """The messages, and whether the answer continues the last. An empty last turn of the assistant's is dropped."""
    if not messages or messages[-1].role != "assistant" or messages[-1].calls:
        return messages, False
    if not messages[-1].content and len(messages) > 1:
        return messages[:-1], False
    return messages, True
