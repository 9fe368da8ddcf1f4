"""The replies of Ollama's chat and generate."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Start, Writer, ndjson
from potluck.server.dialects.events import End, Event, Json
from potluck.server.dialects.openai.writers import chat_logprobs

_NS_PER_S = 10**9


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def tagged(name: str) -> str:
    """Front ends add this tag to a name that has none, and then look for that in the list of models."""
    return name if ":" in name else f"{name}:latest"


class _Writer(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, start: Start) -> None:
        self._start = start
        self._started_ns = time.monotonic_ns()

    def opening(self) -> Iterator[str]:
        if not self._start.prompt_tokens:
            yield ndjson(self.whole([]))

    def write(self, event: Event) -> Iterator[str]:
        """The last line has no text, as some front ends take none from it."""
        if event.parts or event.scores:
            yield ndjson(self._chunk(event))
        if event.end:
            yield ndjson(self._chunk(Event(0)) | self._done(event.end))

    def keep_alive(self) -> str:
        """NDJSON has no comments, and Ollama's client fails on a blank line."""
        return ndjson(self._chunk(Event(0)))

    def failure(self, error: ApiError) -> Iterator[str]:
        yield ndjson(error_body(error))

    def whole(self, answers: Sequence[Event]) -> Json:
        if not answers:  # a request with no prompt only asks that the model be loaded
            return self._chunk(Event(0)) | {"done": True, "done_reason": "load"}
        assert answers[0].end
        return self._chunk(answers[0]) | self._done(answers[0].end)

    @abstractmethod
    def _said(self, event: Event) -> Json: ...

    def _chunk(self, event: Event) -> Json:
        head = {"model": tagged(self._start.model), "created_at": datetime.now(UTC).isoformat()}
        scores = {"logprobs": chat_logprobs(event.scores)} if event.scores else {}
        return {**head, **self._said(event), **scores, "done": False}

    def _done(self, end: End) -> Json:
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._started_ns,
            "load_duration": 0,
            "prompt_eval_count": end.prompt_tokens,
            "prompt_eval_duration": round(end.prompt_s * _NS_PER_S),
            "eval_count": len(end.token_ids),
            "eval_duration": max(round(end.decode_s * _NS_PER_S), 1),  # clients divide by it
        }


class ChatWriter(_Writer):
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._calls = 0

    def _said(self, event: Event) -> Json:
        message = {"role": "assistant", "content": event.content, **_thinking(event)}
        for call in event.calls:
            function = {"index": self._calls, "name": call.name, "arguments": json.loads(call.arguments)}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            self._calls += 1
        return {"message": message}


class GenerateWriter(_Writer):
    def _said(self, event: Event) -> Json:
        return {"response": event.content, **_thinking(event)}


def _thinking(event: Event) -> Json:
    return {"thinking": event.reasoning} if event.reasoning else {}
