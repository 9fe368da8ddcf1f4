"""Makes a chat's turns from messages that a dialect gives in pieces."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from potluck.server.dialects.events import Call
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


def link_results(messages: Iterable[Message]) -> list[Message]:
    """Each result with both the id and the name of its call. A dialect has one, and a template may want either."""
    linked: list[Message] = []
    unanswered: list[Call] = []
    for message in messages:
        if message.role == "assistant":
            unanswered = list(message.calls)
        elif message.role == "tool" and (call := _answered_call(message, unanswered)):
            unanswered.remove(call)
            message = replace(message, call_id=call.id, name=call.name)
        linked.append(message)
    return linked


def split_prefill(messages: Sequence[Message]) -> tuple[Sequence[Message], bool]:
    """The messages, and whether the answer continues the last. An empty last turn of the assistant's is dropped."""
    if not messages or messages[-1].role != "assistant" or messages[-1].calls:
        return messages, False
    if not messages[-1].content and len(messages) > 1:
        return messages[:-1], False
    return messages, True


def _answered_call(result: Message, calls: Sequence[Call]) -> Call | None:
    if result.call_id:
        return next((call for call in calls if call.id == result.call_id), None)
    return next((call for call in calls if not result.name or call.name == result.name), None)
