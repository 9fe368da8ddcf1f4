"""The replies of OpenAI's chat and completions."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from potluck.server.api_error import ApiError
from potluck.server.dialects.dialect import Start, Writer, sse
from potluck.server.dialects.events import Call, End, Event, Json, TokenScore


@dataclass(frozen=True)
class Wanted:
    """What a body asks of its reply's form."""

    choices: int  # for each prompt
    scores: bool
    streamed_usage: bool


class _Writer(Writer):
    _id_prefix: ClassVar[str]
    _whole_kind: ClassVar[str]
    _chunk_kind: ClassVar[str]

    def __init__(self, start: Start, wanted: Wanted) -> None:
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "model": start.model,
            "created": int(time.time()),
        }
        self._start, self._wanted = start, wanted
        self._ends: dict[int, End] = {}

    def write(self, event: Event) -> Iterator[str]:
        yield self._chunk([self._choice(event) | self._delta(event)])

    def closing(self) -> Iterator[str]:
        if self._wanted.streamed_usage:
            yield self._chunk([], usage=self._usage())
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[str]:
        yield sse(error.body)

    def whole(self, answers: Sequence[Event]) -> Json:
        choices = [self._choice(answer) | self._answer(answer) for answer in answers]
        return self._head | {"object": self._whole_kind, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _answer(self, answer: Event) -> Json: ...

    @abstractmethod
    def _delta(self, event: Event) -> Json: ...

    @abstractmethod
    def _logprobs(self, event: Event) -> Json: ...

    def _chunk(self, choices: list[Json], **more: Json) -> str:
        return sse(self._head | {"object": self._chunk_kind, "choices": choices} | more)

    def _choice(self, event: Event) -> Json:
        if event.end:
            self._ends[event.choice] = event.end
        logprobs = self._logprobs(event) if self._wanted.scores else None
        return {"index": event.choice, "logprobs": logprobs, "finish_reason": event.end and event.end.reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [end for choice, end in self._ends.items() if choice % self._wanted.choices == 0]
        prompt = sum(end.prompt_tokens for end in firsts)
        completion = sum(len(end.token_ids) for end in self._ends.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(end.reasoning_tokens for end in self._ends.values())},
        }


class ChatWriter(_Writer):
    _id_prefix, _whole_kind, _chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, start: Start, wanted: Wanted) -> None:
        super().__init__(start, wanted)
        self._calls = Counter[int]()  # that each choice has streamed

    def opening(self) -> Iterable[str]:
        first = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([{"index": index} | first]) for index in range(len(self._start.prompt_tokens))]

    def _answer(self, answer: Event) -> Json:
        message: Json = {"role": "assistant", "content": answer.content}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["content"] = answer.content or None
            message["tool_calls"] = [_call(call) for call in answer.calls]
        return {"message": message}

    def _delta(self, event: Event) -> Json:
        numbered = enumerate(event.calls, self._calls[event.choice])
        calls = [{"index": index} | _call(call) for index, call in numbered]
        self._calls[event.choice] += len(calls)
        delta = {"reasoning_content": event.reasoning, "content": event.content, "tool_calls": calls}
        return {"delta": {key: value for key, value in delta.items() if value}}

    def _logprobs(self, event: Event) -> Json:
        return {"content": chat_logprobs(event.scores)}


class CompletionWriter(_Writer):
    _id_prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"
    most_scores = 80_000  # they take a third of a chat's memory

    def _answer(self, answer: Event) -> Json:
        return {"text": answer.content}

    def _delta(self, event: Event) -> Json:
        return {"text": event.content}

    def _logprobs(self, event: Event) -> Json:
        return {
            "tokens": [score.text for score in event.scores],
            "token_logprobs": [score.logprob for score in event.scores],
            "top_logprobs": [_alternatives(score) for score in event.scores],
            "text_offset": [score.offset for score in event.scores],
        }


def _alternatives(score: TokenScore) -> dict[str, float] | None:
    """Tokens that are parts of characters are spelled alike, and the likeliest of them is kept."""
    return None if score.logprob is None else dict(reversed(score.top))


def chat_logprobs(scores: Sequence[TokenScore]) -> list[Json]:
    return [_token(one.text, one.logprob) | {"top_logprobs": [_token(*pair) for pair in one.top]} for one in scores]


def _token(text: str, logprob: float | None) -> Json:
    return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


def _call(call: Call) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
