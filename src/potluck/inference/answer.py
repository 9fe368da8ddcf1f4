"""A running request's output: its new tokens as text, and the conditions that end it."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Literal

from potluck.data.replies.reader import ReplyReader
from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.request import Completion, Output, Request
from potluck.inference.request_state import RequestState
from potluck.memory.process import peak_resident_bytes

Decode = Callable[[Sequence[int]], str]
_SPACING_TOKENS = 8  # of a raw prompt, enough to decide how its continuation is spelled


class Answer:
    def __init__(self, request: Request, cached: CachedSequence, decode: Decode) -> None:
        pipeline, prompt = cached.pipeline, request.tokens
        most = sys.maxsize if request.max_tokens is None else request.max_tokens
        limit = min(len(prompt) + most, pipeline.context or sys.maxsize)
        self.state = RequestState(cached, list(prompt), request.new_sampler(), limit, request.end_tokens)
        self.state.prompt_scores = [] if request.prompt_scores else None
        with self.state.failing_alone():  # the tokens that a grammar forces first are read with the prompt
            self.state.tokens += self.state.sampler.forced(prompt)[: max(0, limit - len(prompt) - 1)]
        self._request = request
        self._tokens: list[int] = []
        before = prompt[-_SPACING_TOKENS:] if request.reply.continues else ()
        self._reader = ReplyReader(request.reply, decode, request.stops, before)
        self._started = self._first = self._last = time.perf_counter() - cached.finding_s
        self._passes, self._bytes_read = pipeline.passes, pipeline.reader.bytes_read

    def take_new(self, load_s: float) -> Output:
        """Turn the tokens that the last pass added into text."""
        self._last = time.perf_counter()
        if not self._tokens:
            self._first = self._last
        request, reader, detokenizer = self._request, self._reader, self._reader.detokenizer
        before = len(self._tokens)
        reason: Literal["stop", "length"] | None = "length" if request.max_tokens == 0 else None
        for token in self.state.tokens[len(request.tokens) + before :]:
            self._tokens.append(token)
            if token not in request.end_tokens:
                reader.push(token)
            is_full = len(request.tokens) + len(self._tokens) == self.state.limit
            if token in request.end_tokens or detokenizer.stopped or is_full:
                reader.finish()
                reason = "stop" if token in request.end_tokens or detokenizer.stopped else "length"
                break
        text, parts = reader.take_new()
        new = self._tokens[before:]
        scores = self.state.scores[: len(new)]
        if not request.prompt_scores:  # evaluation harnesses cut off the last score, and take it to be the answer's
            scores = [score for score in scores if score.token not in request.end_tokens]
        self.state.scores.clear()
        completion = self._completion(reason, load_s) if reason else None
        return Output(text, scores, completion, len(new), parts=parts)

    def _completion(self, reason: Literal["stop", "length"], load_s: float) -> Completion:
        pipeline, decoding_s = self.state.cached.pipeline, self._last - self._first
        return Completion(
            text=self._reader.text,
            token_ids=self._tokens,
            finish_reason=reason,
            prompt_tokens=len(self._request.tokens),
            load_s=load_s,
            first_token_s=self._first - self._started,
            decode_tokens_per_s=(len(self._tokens) - 1) / decoding_s if decoding_s else None,
            passes=pipeline.passes - self._passes,
            bytes_read=pipeline.reader.bytes_read - self._bytes_read,
            peak_ram_bytes=peak_resident_bytes(),
            cached_tokens=self.state.cached.cached_tokens,
            reasoning_tokens=self._reader.reasoning_tokens,
            stop_string=self._reader.detokenizer.stop_string,
            reasoning=self._reader.reasoning,
            content=self._reader.content,
            tool_calls=tuple(self._reader.calls),
        )
