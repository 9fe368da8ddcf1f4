"""The scheduler: it admits requests to the batch, turns their tokens into text, and ends them."""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from potluck.data.detokenizer import Detokenizer
from potluck.inference.decoding import Decoder, RequestState
from potluck.inference.prefix_cache import CachedSequence, PrefixCache
from potluck.inference.sampling import Score
from potluck.memory.process import peak_resident_bytes
from potluck.options import Sampling
from potluck.planner.decide import Workload
from potluck.progress import Progress, silent

Decode = Callable[[Sequence[int]], str]
_SPACING_TOKENS = 8  # of a raw prompt, enough to decide how its continuation is spelled
_MOST_AT_ONCE = 32
_LONG_ANSWER_TOKENS = 1024  # max_tokens is a ceiling, and few answers go past this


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

    @property
    def workload(self) -> Workload:
        return Workload(len(self.tokens), min(self.max_tokens or Workload.new_tokens, _LONG_ANSWER_TOKENS))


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
class Output:
    """What one step added to an answer."""

    text: str
    scores: Sequence[Score]
    completion: Completion | None
    tokens: int = 0


class _Answer:
    """A running request's output: it detokenizes the new tokens and checks the stop conditions."""

    def __init__(self, request: Request, cached: CachedSequence, decode: Decode) -> None:
        pipeline, prompt = cached.pipeline, request.tokens
        limit = min(len(prompt) + (request.max_tokens or sys.maxsize), pipeline.context or sys.maxsize)
        self.state = RequestState(cached, list(prompt), request.sampling, limit, request.top_scores)
        self._request, self._text = request, ""
        self._tokens: list[int] = []
        self._detokenizer = Detokenizer(decode, request.stops, prompt[-_SPACING_TOKENS:] if request.continues else ())
        self._started = self._first = self._last = time.perf_counter()
        self._passes, self._bytes_read = pipeline.passes, pipeline.reader.bytes_read

    def take_new(self, load_s: float) -> Output:
        """Turn the tokens that the last pass added into text."""
        self._last = time.perf_counter()
        if not self._tokens:
            self._first = self._last
        request, detokenizer = self._request, self._detokenizer
        piece, before = "", len(self._tokens)
        reason: Literal["stop", "length"] | None = None
        for token in self.state.tokens[len(request.tokens) + before :]:
            self._tokens.append(token)
            if token not in request.end_tokens:
                piece += detokenizer.push(token)
            is_full = len(request.tokens) + len(self._tokens) == self.state.limit
            if token in request.end_tokens or detokenizer.stopped or is_full:
                piece += detokenizer.finish()
                reason = "stop" if token in request.end_tokens or detokenizer.stopped else "length"
                break
        self._text += piece
        new = self._tokens[before:]
        scores = [score for score in self.state.scores[: len(new)] if score.token not in request.end_tokens]
        self.state.scores.clear()
        return Output(piece, scores, self._completion(reason, load_s) if reason else None, len(new))

    def _completion(self, reason: Literal["stop", "length"], load_s: float) -> Completion:
        pipeline, decoding_s = self.state.cached.pipeline, self._last - self._first
        return Completion(
            text=self._text,
            token_ids=self._tokens,
            finish_reason=reason,
            prompt_tokens=len(self._request.tokens),
            load_s=load_s,
            first_token_s=self._first - self._started,
            decode_tokens_per_s=(len(self._tokens) - 1) / decoding_s if decoding_s else None,
            passes=pipeline.passes - self._passes,
            bytes_read=pipeline.reader.bytes_read - self._bytes_read,
            peak_ram_bytes=peak_resident_bytes(),
        )


class Scheduler:
    """Continuous batching of numbered requests. Several schedulers may take turns with one decoder."""

    def __init__(self, decoder: Decoder, prefixes: PrefixCache, decode: Decode, load_s: float) -> None:
        self.pipeline = decoder.pipeline
        self._decoder, self._prefixes, self._decode, self._load_s = decoder, prefixes, decode, load_s
        self._active: dict[int, _Answer] = {}

    def has_room(self) -> bool:
        held = sum(len(answer.state.tokens) for answer in self._active.values())
        most = min(_MOST_AT_ONCE, self.pipeline.most_rows())
        return not self._active or (len(self._active) < most and held < self.pipeline.most_held_tokens())

    def add(self, number: int, request: Request) -> None:
        self._active[number] = _Answer(request, self._prefixes.take(request.tokens), self._decode)

    def abort(self, number: int) -> None:
        if answer := self._active.pop(number, None):
            self._prefixes.put(answer.state.cached)

    def step(self, progress: Progress) -> list[tuple[int, Output]]:
        """One pass. A request that it completes leaves the batch."""
        self._decoder.advance([answer.state for answer in self._active.values()], progress)
        outputs = [(number, answer.take_new(self._load_s)) for number, answer in self._active.items()]
        for number, output in outputs:
            if output.completion:
                self.abort(number)
        return outputs

    def run(self, requests: Iterable[tuple[int, Request]], progress: Progress) -> Generator[tuple[int, Output]]:
        """Answer numbered requests, taking each when there is room."""
        waiting = iter(requests)
        try:
            while True:
                while self.has_room() and (entry := next(waiting, None)):
                    self.add(*entry)
                if not self._active:
                    return
                yield from self.step(progress)
                progress = silent
        finally:
            for number in list(self._active):
                self.abort(number)
