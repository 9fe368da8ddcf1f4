"""From requests to answers: admitting them to the batch, turning their tokens into text, and ending them."""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from potluck.data.textstream import TextStream
from potluck.generation.context import Context
from potluck.generation.decoding import Decoder, Text
from potluck.generation.sampling import Sampling
from potluck.memory.process import peak_resident_bytes
from potluck.progress import Progress, silent

_SPACING_TOKENS = 8  # of a raw prompt, enough to decide how its continuation is spelled
_MOST_AT_ONCE = 32


@dataclass(frozen=True)
class Request:
    """A prompt and its options, checked and ready to run."""

    tokens: list[int]
    continues: bool  # whether the answer carries on the prompt's own text
    sampling: Sampling
    max_tokens: int | None
    stops: tuple[str, ...]
    end_tokens: frozenset[int]


@dataclass(frozen=True)
class Completion:
    """A finished answer and what it cost. In a batch, the passes and the bytes were shared with other answers."""

    text: str
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    load_s: float
    first_token_s: float
    decode_tokens_per_s: float | None  # None if there was only one token
    passes: int
    bytes_read: int  # of weights, from the disk
    peak_ram_bytes: int


class _Answer:
    def __init__(self, index: int, request: Request, context: Context, spell: Callable[[Sequence[int]], str]) -> None:
        chain, prompt = context.chain, request.tokens
        limit = min(len(prompt) + (request.max_tokens or sys.maxsize), chain.context or sys.maxsize)
        self.index, self.text = index, Text(context, list(prompt), request.sampling, limit)
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._request = request
        self._stream = TextStream(spell, request.stops, prompt[-_SPACING_TOKENS:] if request.continues else ())
        self._written = ""
        self._started = self._first = self._last = time.perf_counter()
        self._passes, self._bytes_read = chain.passes, chain.bytes_read

    def take_new(self) -> str:
        """Deal with the tokens that the last pass added, and return their text."""
        self._last = time.perf_counter()
        self._first = self._first if self.tokens else self._last
        prompt_tokens, piece = len(self._request.tokens), ""
        for token in self.text.tokens[prompt_tokens + len(self.tokens) :]:
            self.tokens.append(token)
            ends = token in self._request.end_tokens
            piece += "" if ends else self._stream.push(token)
            if ends or self._stream.stopped or prompt_tokens + len(self.tokens) == self.text.limit:
                piece += self._stream.finish()
                self.finish_reason = "stop" if ends or self._stream.stopped else "length"
                break
        self._written += piece
        return piece

    def completion(self, load_s: float) -> Completion:
        assert self.finish_reason
        chain, later = self.text.context.chain, len(self.tokens) - 1
        return Completion(
            text=self._written,
            token_ids=self.tokens,
            finish_reason=self.finish_reason,
            prompt_tokens=len(self._request.tokens),
            load_s=load_s,
            first_token_s=self._first - self._started,
            decode_tokens_per_s=later / (self._last - self._first) if self._last > self._first else None,
            passes=chain.passes - self._passes,
            bytes_read=chain.bytes_read - self._bytes_read,
            peak_ram_bytes=peak_resident_bytes(),
        )


class Answerer:
    def __init__(
        self, decoder: Decoder, spell: Callable[[Sequence[int]], str], load_s: float, progress: Progress
    ) -> None:
        self._decoder, self._spell, self._load_s, self._progress = decoder, spell, load_s, progress
        self._idle: list[Context] = []  # the last answer's, in case the next prompt starts the same way

    def answer(self, requests: Iterable[tuple[int, Request]]) -> Generator[tuple[int, str | Completion], None, None]:
        """For each numbered request, pieces of text and then its completion. A request is taken when there is room."""
        waiting = iter(requests)
        active: list[_Answer] = []
        progress = self._progress
        try:
            while True:
                while self._has_room(active) and (entry := next(waiting, None)):
                    active.append(_Answer(*entry, self._take_context(), self._spell))
                if not active:
                    return
                self._decoder.advance([answer.text for answer in active], progress)
                progress = silent
                for answer, piece in [(answer, answer.take_new()) for answer in active]:
                    if piece:
                        yield answer.index, piece
                    if answer.finish_reason:
                        active.remove(answer)
                        self._retire(answer.text.context)
                        yield answer.index, answer.completion(self._load_s)
        finally:
            for answer in active:
                self._retire(answer.text.context)

    def _has_room(self, active: Sequence[_Answer]) -> bool:
        chain, held = self._decoder.chain, sum(len(answer.text.tokens) for answer in active)
        return not active or (len(active) < min(_MOST_AT_ONCE, chain.most_rows()) and held < chain.most_held_tokens())

    def _take_context(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            return Context(self._decoder.chain)

    def _retire(self, context: Context) -> None:
        older, self._idle = self._idle, [context]
        for other in older:
            other.free()
