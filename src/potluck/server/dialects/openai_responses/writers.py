"""A response, and the events that build it."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Start, Writer, sse
from potluck.server.dialects.events import Call, Content, End, Event, Json, Reasoning, TokenScore
from potluck.server.dialects.openai.writers import chat_logprobs


class ResponseWriter(Writer):
    """`settings` is what a response repeats of its request, as JSON, which takes less memory than objects.

    `namespaced` has the fields of a call to each function that is in a namespace.
    """

    def __init__(self, start: Start, settings: str, namespaced: Mapping[str, Json]) -> None:
        self._settings, self._namespaced = settings, namespaced
        self._output: list[Json] = []
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": start.model,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            "background": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at", "previous_response_id")),
        }
        self._numbers = itertools.count()
        self._open: type[Content | Reasoning] | None = None  # the kind of the last item, while its text may grow
        self._scores: list[Json] = []  # of tokens whose text has not come yet

    def opening(self) -> Iterator[str]:
        yield self._event("response.created", response=self._snapshot())
        yield self.keep_alive()

    def write(self, event: Event) -> Iterator[str]:
        self._scores += _logprobs(event.scores)
        for part in event.parts:
            if type(part) is not self._open:
                yield from self._close_text("completed")
            if isinstance(part, Call):
                yield from self._call(part)
            else:
                yield from self._text(part)
        if event.end:
            yield from self._finish(event.end)

    def keep_alive(self) -> str:
        """An event, because a comment does not reset Codex's timer."""
        return self._event("response.in_progress", response=self._snapshot())

    def failure(self, error: ApiError) -> Iterator[str]:
        """Agents read the first event, and OpenAI's client raises on the second."""
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield self._event("response.failed", response=self._snapshot())
        yield self._event("error", code="server_error", message=error.message, param=None, **error.body)

    def whole(self, answers: Sequence[Event]) -> Json:
        for _ in self.write(answers[0]):
            pass
        return self._snapshot()

    def _snapshot(self) -> Json:
        return self._response | json.loads(self._settings)

    def _text(self, part: Content | Reasoning) -> Iterator[str]:
        if not self._open:
            yield from self._open_text(type(part))
        (content,) = self._output[-1]["content"]
        content["text"] += part.text
        scores = {"logprobs": self._take_scores(content)} if self._open is Content else {}
        yield self._content_event(f"response.{content['type']}.delta", delta=part.text, **scores)

    def _open_text(self, kind: type[Content | Reasoning]) -> Iterator[str]:
        self._open = kind
        item: Json
        content: Json
        if kind is Content:
            item = {"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []}
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            item = {"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []}
            content = {"type": "reasoning_text", "text": ""}
        yield self._add_item(item)
        item["content"].append(content)
        yield self._content_event("response.content_part.added", part=content)

    def _close_text(self, status: str) -> Iterator[str]:
        if not self._open:
            return
        (content,) = self._output[-1]["content"]
        scores = {"logprobs": content["logprobs"]} if self._open is Content else {}
        self._open = None
        yield self._content_event(f"response.{content['type']}.done", text=content["text"], **scores)
        yield self._content_event("response.content_part.done", part=content)
        yield self._end_item(status)

    def _take_scores(self, content: Json) -> list[Json]:
        scores, self._scores = self._scores, []
        content["logprobs"] += scores
        return scores

    def _call(self, call: Call) -> Iterator[str]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": f"call_{call.id}", "name": call.name}
        item |= {**self._namespaced.get(call.name, {}), "arguments": ""}
        yield self._add_item(item)
        item["arguments"] = call.arguments
        yield self._item_event("response.function_call_arguments.delta", delta=call.arguments)
        yield self._item_event("response.function_call_arguments.done", name=item["name"], arguments=call.arguments)
        yield self._end_item("completed")

    def _finish(self, end: End) -> Iterator[str]:
        status = "incomplete" if end.reason == "length" else "completed"
        if self._open is Content:
            self._take_scores(self._output[-1]["content"][0])
        yield from self._close_text(status)
        self._response |= {"status": status, "usage": _usage(end)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        yield self._event(f"response.{status}", response=self._snapshot())

    def _add_item(self, item: Json) -> str:
        item["status"] = "in_progress"
        self._output.append(item)
        return self._event("response.output_item.added", output_index=len(self._output) - 1, item=item)

    def _end_item(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._event("response.output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _content_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return sse({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _logprobs(scores: Sequence[TokenScore]) -> list[Json]:
    """As in a chat, but `bytes` may not be null."""
    entries = chat_logprobs(scores)
    for entry in entries:
        for token in entry, *entry["top_logprobs"]:
            token["bytes"] = token["bytes"] or []
    return entries


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(end.token_ids),
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
        "total_tokens": end.prompt_tokens + len(end.token_ids),
    }
