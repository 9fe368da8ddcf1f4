"""Answers in OpenAI's shapes. A whole one is the sum of what would have been streamed."""

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from potluck.inference.sampling import Score
from potluck.inference.scheduler import Output
from potluck.server.dialects.openai.tool_calls import CallFinder

Json = dict[str, Any]


class _Choice:
    def __init__(self, tools: Collection[str]) -> None:
        self.finder, self.text, self.scores, self.offset = CallFinder(tools), "", list[Score](), 0
        self.calls: list[Json] = []
        self.finish_reason: str | None = None


class Reply:
    """`spell` gives one token's text. Each prompt has `repeats` choices in a row."""

    def __init__(
        self, model: str, chat: bool, prompt_tokens: Sequence[int], repeats: int, scored: bool, tools: Collection[str],
        spell: Callable[[int], str], streams: bool, most_calls: int | None,
    ) -> None:  # fmt: skip
        self._chat, self._scored, self._spell, self._prompt_tokens, self._tokens = (
            chat,
            scored,
            spell,
            sum(prompt_tokens),
            0,
        )
        self._streams, self._most_calls, self.kept_scores = streams, most_calls, 0
        self._head: Json = {"id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}", "model": model}
        self._head |= {"created": int(time.time())}
        self._choices = [_Choice(tools) for _ in range(len(prompt_tokens) * repeats)]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([{"index": index} | start]) for index in range(len(self._choices) * self._chat)]

    def take(self, index: int, event: Output) -> Json | None:
        """The chunk to stream, if there is anything to say."""
        choice = self._choices[index]
        text = choice.finder.push(event.text)
        if event.completion:
            rest, calls_found = choice.finder.finish()
            choice.calls = calls_found[: self._most_calls]
            text, self._tokens = text + rest, self._tokens + len(event.completion.token_ids)
            choice.finish_reason = "tool_calls" if choice.calls else event.completion.finish_reason
        if not self._streams:
            choice.text += text
            choice.scores += event.scores
            self.kept_scores += sum(1 + len(score.top) for score in event.scores)
            return None
        if not (text or event.scores or event.completion):
            return None
        calls = {"tool_calls": [{"index": at} | call for at, call in enumerate(choice.calls)]} if choice.calls else {}
        body = {"delta": ({"content": text} if text else {}) | calls} if self._chat else {"text": text}
        chunk = self._chunk([self._entry(index, event.scores, choice.offset) | body])
        choice.offset += sum(len(self._spell(score.token)) for score in event.scores)
        return chunk

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            message: Json = {"role": "assistant", "content": choice.text}
            message |= {"content": choice.text.strip() or None, "tool_calls": choice.calls} if choice.calls else {}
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
            return {
                "content": [
                    self._token(one.token, one.logprob) | {"top_logprobs": [self._token(*pair) for pair in one.top]}
                    for one in scores
                ]
            }
        texts = [self._spell(one.token) for one in scores]
        return {
            "tokens": texts,
            "token_logprobs": [one.logprob for one in scores],
            "top_logprobs": [{self._spell(token): value for token, value in reversed(one.top)} for one in scores],
            "text_offset": [(offset := offset + len(text)) - len(text) for text in texts],
        }

    def _token(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}
