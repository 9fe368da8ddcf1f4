"""The replies of Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from potluck.server.api_error import ApiError
from potluck.server.dialects.anthropic.signatures import sign
from potluck.server.dialects.dialect import Start, Writer, sse
from potluck.server.dialects.events import Call, Content, End, Event, Json, Part, Reasoning

Display = Literal["text", "signature", "nothing"]  # what a reply has of the model's reasoning
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message
    if error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # this API has no code for it, so agents look for these words
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter(Writer):
    def __init__(self, start: Start, display: Display, max_tokens: int) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._start, self._display, self._max_tokens = start, display, max_tokens
        self._index = -1
        self._open: type[Part] | None = None  # the kind of block that is being streamed
        self._hidden = ""  # its reasoning, if only a signature is shown

    def opening(self) -> Iterator[str]:
        usage = {"input_tokens": self._start.prompt_tokens[0], "output_tokens": 0}
        yield _event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}, usage))

    def write(self, event: Event) -> Iterator[str]:
        for part in self._shown(event.parts):
            if type(part) is not self._open:
                yield from self._stop_block()
                yield self._start_block(part)
            yield from self._extend_block(part)
        if event.end:
            yield from self._stop_block()
            yield _event("message_delta", delta=self._stop(event.end), usage=_usage(event.end))

    def closing(self) -> Iterator[str]:
        yield _event("message_stop")

    def keep_alive(self) -> str:
        return _event("ping")

    def failure(self, error: ApiError) -> Iterator[str]:
        yield sse(error_body(error), "error")

    def whole(self, answers: Sequence[Event]) -> Json:
        (answer,) = answers
        assert answer.end
        blocks = [self._block(part) for part in self._shown(answer.parts)]
        return self._message(blocks, self._stop(answer.end), _usage(answer.end))

    def _message(self, blocks: list[Json], stop: Json, usage: Json) -> Json:
        return {**self._head, "model": self._start.model, "content": blocks, **stop, "usage": usage}

    def _shown(self, parts: Iterable[Part]) -> list[Part]:
        """Some models reason even when told not to, and a client that did not ask for it expects text first."""
        return [part for part in parts if self._display != "nothing" or not isinstance(part, Reasoning)]

    def _block(self, part: Part) -> Json:
        if isinstance(part, Call):
            return _tool_use(part, json.loads(part.arguments))
        if isinstance(part, Content):
            return {"type": "text", "text": part.text}
        shown, hidden = (part.text, "") if self._display == "text" else ("", part.text)
        return {"type": "thinking", "thinking": shown, "signature": sign(hidden)}

    def _start_block(self, part: Part) -> str:
        self._index += 1
        self._open, self._hidden = type(part), ""
        if isinstance(part, Call):
            empty = _tool_use(part, {})
        elif isinstance(part, Content):
            empty = {"type": "text", "text": ""}
        else:
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        return _event("content_block_start", index=self._index, content_block=empty)

    def _extend_block(self, part: Part) -> Iterator[str]:
        if isinstance(part, Call):
            yield self._delta("input_json_delta", partial_json=part.arguments)
            yield from self._stop_block()
        elif isinstance(part, Content):
            yield self._delta("text_delta", text=part.text)
        elif self._display == "text":
            yield self._delta("thinking_delta", thinking=part.text)
        else:
            self._hidden += part.text

    def _stop_block(self) -> Iterator[str]:
        if self._open is Reasoning:
            yield self._delta("signature_delta", signature=sign(self._hidden))
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._open = None

    def _delta(self, kind: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _stop(self, end: End) -> Json:
        if end.reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if end.reason == "stop":
            return {"stop_reason": "stop_sequence" if end.stop_string else "end_turn", "stop_sequence": end.stop_string}
        is_full = len(end.token_ids) < self._max_tokens
        return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}


def _event(kind: str, **fields: Any) -> str:
    return sse({"type": kind, **fields}, kind)


def _tool_use(call: Call, arguments: Json) -> Json:
    return {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": arguments}


def _usage(end: End) -> Json:
    """The three counts of input add up to the prompt."""
    return {
        "input_tokens": end.prompt_tokens - end.cached_tokens,
        "cache_read_input_tokens": end.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(end.token_ids),
        "output_tokens_details": {"thinking_tokens": end.reasoning_tokens},
    }
