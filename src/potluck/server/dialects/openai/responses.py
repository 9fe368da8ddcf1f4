"""Answers in OpenAI's shapes. A whole one is the sum of what would have been streamed."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from potluck.data.replies.parts import Content, ToolCall
from potluck.inference.request import Output, Request
from potluck.inference.sampling import Score
from potluck.server.dialects.openai.requests import Body, ChatBody

Json = dict[str, Any]


@dataclass
class _Choice:
    text: str = ""
    offset: int = 0  # of the next token in the text, for a stream's log-probabilities
    scores: list[Score] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}  # Mistral wants nine


class Reply:
    """The answer to one body, with a choice for each of `requests`. `spell` gives one token's text."""

    def __init__(self, model: str, body: Body, requests: Sequence[Request], spell: Callable[[int], str]) -> None:
        self._chat, self._spell = isinstance(body, ChatBody), spell  # the body is large, and is not kept
        self.streams, self.with_usage = body.stream, body.stream_options.get("include_usage")
        self._scored = requests[0].top_scores is not None
        self._most_calls = None if body.parallel_tool_calls else 1
        self._prompt_tokens = sum(len(one.tokens) for one in requests[:: body.n])
        self._tokens = self.kept_scores = 0
        id = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head: Json = {"id": id, "model": model, "created": int(time.time())}
        self._choices = [_Choice() for _ in requests]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([{"index": index} | start]) for index in range(len(self._choices))] if self._chat else []

    def take(self, index: int, event: Output) -> Json | None:
        """Add a choice's output. Return the chunk to stream, if there is one."""
        choice = self._choices[index]
        text = "".join(part.text for part in event.parts if isinstance(part, Content))
        choice.calls += [_call(part) for part in event.parts if isinstance(part, ToolCall)]
        if event.completion:
            choice.calls = choice.calls[: self._most_calls]
            self._tokens += len(event.completion.token_ids)
            choice.finish_reason = "tool_calls" if choice.calls else event.completion.finish_reason
        if not self.streams:
            choice.text += text
            choice.scores += event.scores
            self.kept_scores += sum(1 + len(score.top) for score in event.scores)
            return None
        if not (text or event.scores or event.completion):
            return None
        delta: Json = {"content": text} if text else {}
        if choice.calls and event.completion:
            delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(choice.calls)]
        body = {"delta": delta} if self._chat else {"text": text}
        chunk = self._chunk([self._entry(index, event.scores, choice.offset) | body])
        choice.offset += sum(len(self._spell(score.token)) for score in event.scores)
        return chunk

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            message: Json = {"role": "assistant", "content": choice.text}
            if choice.calls:
                message |= {"content": choice.text.strip() or None, "tool_calls": choice.calls}
            body = {"message": message} if self._chat else {"text": choice.text}
            choices.append(self._entry(index, choice.scores, 0) | body)
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        prompt, own = self._prompt_tokens, self._tokens
        return {"prompt_tokens": prompt, "completion_tokens": own, "total_tokens": prompt + own}

    def _entry(self, index: int, scores: Sequence[Score], offset: int) -> Json:
        logprobs = self._logprobs(scores, offset) if self._scored else None
        return {"index": index, "logprobs": logprobs, "finish_reason": self._choices[index].finish_reason}

    def _logprobs(self, scores: Sequence[Score], offset: int) -> Json:
        if self._chat:
            return {"content": [self._token(one.token, one.logprob) | self._alternatives(one) for one in scores]}
        texts = [self._spell(one.token) for one in scores]
        return {
            "tokens": texts,
            "token_logprobs": [one.logprob for one in scores],
            "top_logprobs": [{self._spell(token): value for token, value in reversed(one.top)} for one in scores],
            "text_offset": list(itertools.accumulate(map(len, texts), initial=offset))[:-1],
        }

    def _alternatives(self, score: Score) -> Json:
        return {"top_logprobs": [self._token(*pair) for pair in score.top]}

    def _token(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}
