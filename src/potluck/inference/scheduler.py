"""From requests to answers: admitting them to the batch, turning their tokens into text, and ending them."""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from potluck.data.detokenizer import Detokenizer
from potluck.inference.decoding import Decoder, RequestState
from potluck.inference.prefix_cache import CachedSequence, PrefixCache
from potluck.inference.sampling import Sampling, Score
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
    top_scores: int | None = None  # the alternatives to give with each token's log-probability, if that is wanted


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


@dataclass(frozen=True)
class Event:
    """What one pass added to an answer."""

    text: str
    scores: Sequence[Score]
    completion: Completion | None
    tokens: int = 0


class _Answer:
    def __init__(self, request: Request, context: CachedSequence, spell: Callable[[Sequence[int]], str]) -> None:
        pipeline, prompt = context.pipeline, request.tokens
        limit = min(len(prompt) + (request.max_tokens or sys.maxsize), pipeline.context or sys.maxsize)
        self.text = RequestState(context, list(prompt), request.sampling, limit, request.top_scores)
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._request = request
        self._stream = Detokenizer(spell, request.stops, prompt[-_SPACING_TOKENS:] if request.continues else ())
        self._written = ""
        self._started = self._first = self._last = time.perf_counter()
        self._passes, self._bytes_read = pipeline.passes, pipeline.bytes_read

    def take_new(self, load_s: float) -> Event:
        """Deal with the tokens that the last pass added."""
        self._last = time.perf_counter()
        self._first = self._first if self.tokens else self._last
        prompt_tokens, piece, before = len(self._request.tokens), "", len(self.tokens)
        for token in self.text.tokens[prompt_tokens + len(self.tokens) :]:
            self.tokens.append(token)
            ends = token in self._request.end_tokens
            piece += "" if ends else self._stream.push(token)
            if ends or self._stream.stopped or prompt_tokens + len(self.tokens) == self.text.limit:
                piece += self._stream.finish()
                self.finish_reason = "stop" if ends or self._stream.stopped else "length"
                break
        self._written += piece
        scores = self.text.scores[: len(self.tokens) - before - (self.tokens[-1] in self._request.end_tokens)]
        self.text.scores.clear()
        return Event(piece, scores, self._completion(load_s) if self.finish_reason else None, len(self.tokens) - before)

    def _completion(self, load_s: float) -> Completion:
        assert self.finish_reason
        pipeline, later = self.text.context.pipeline, len(self.tokens) - 1
        return Completion(
            text=self._written,
            token_ids=self.tokens,
            finish_reason=self.finish_reason,
            prompt_tokens=len(self._request.tokens),
            load_s=load_s,
            first_token_s=self._first - self._started,
            decode_tokens_per_s=later / (self._last - self._first) if self._last > self._first else None,
            passes=pipeline.passes - self._passes,
            bytes_read=pipeline.bytes_read - self._bytes_read,
            peak_ram_bytes=peak_resident_bytes(),
        )


class Answerer:
    """The sequences of the last `kept` answers stay, in case a later prompt starts the same way."""

    def __init__(self, decoder: Decoder, spell: Callable[[Sequence[int]], str], load_s: float, kept: int) -> None:
        self.decoder, self.spell, self.load_s, self.contexts = (
            decoder,
            spell,
            load_s,
            PrefixCache(decoder.pipeline, kept),
        )

    def answer(
        self, requests: Iterable[tuple[int, Request]], progress: Progress
    ) -> Generator[tuple[int, str | Completion], None, None]:
        """For each numbered request, pieces of text and then its completion. A request is taken when there is room."""
        waiting, batch = iter(requests), Batch(self)
        try:
            while True:
                while batch.has_room() and (entry := next(waiting, None)):
                    batch.admit(*entry)
                if not batch.active:
                    return
                events, progress = batch.advance(progress), silent
                for index, event in events:
                    if event.text:
                        yield index, event.text
                    if event.completion:
                        yield index, event.completion
        finally:
            for index in list(batch.active):
                batch.drop(index)


class Batch:
    """Answers that share passes, by their numbers."""

    def __init__(self, answerer: Answerer) -> None:
        self.active: dict[int, _Answer] = {}
        self._answerer = answerer

    def has_room(self) -> bool:
        pipeline, active = self._answerer.decoder.pipeline, self.active
        held = sum(len(answer.text.tokens) for answer in active.values())
        return not active or (
            len(active) < min(_MOST_AT_ONCE, pipeline.most_rows()) and held < pipeline.most_held_tokens()
        )

    def admit(self, index: int, request: Request) -> None:
        self.active[index] = _Answer(request, self._answerer.contexts.take(request.tokens), self._answerer.spell)

    def advance(self, progress: Progress) -> list[tuple[int, Event]]:
        """One pass. An answer that it completes leaves the batch."""
        self._answerer.decoder.advance([answer.text for answer in self.active.values()], progress)
        events = [(index, answer.take_new(self._answerer.load_s)) for index, answer in self.active.items()]
        for index, event in events:
            if event.completion:
                self.drop(index)
        return events

    def drop(self, index: int) -> None:
        if answer := self.active.pop(index, None):
            self._answerer.contexts.retire(answer.text.context)
