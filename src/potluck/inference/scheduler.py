"""The scheduler: it admits requests to the batch, and ends them."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace

from potluck.errors import UsageError
from potluck.inference.answer import Answer, Decode
from potluck.inference.cached_sequence import CachedSequence
from potluck.inference.decoding import Decoder
from potluck.inference.prefix_cache import PrefixCache
from potluck.inference.request import Output, Request
from potluck.inference.request_state import RequestState
from potluck.progress import Progress

_MOST_AT_ONCE = 32
_SHARED_TOKENS = 64  # a prompt waits for another to read this many of its own tokens, rather than read them too
_READING = "Reading the prompt"
Event = tuple[int, Output | Exception]  # with the request's number. An exception ends that request


class Scheduler:
    """Continuous batching of numbered requests. Several schedulers may take turns with one decoder."""

    def __init__(self, decoder: Decoder, prefixes: PrefixCache, decode: Decode, load_s: float) -> None:
        self.pipeline = decoder.pipeline
        self._decoder, self._prefixes, self._decode, self._load_s = decoder, prefixes, decode, load_s
        self._added: dict[int, Request] = {}  # not yet started
        self._active: dict[int, Answer] = {}

    @property
    def is_reading(self) -> bool:
        """Whether some request's prompt is still to be read."""
        return bool(self._added or self._reading())

    def has_room(self) -> bool:
        texts = [answer.state.tokens for answer in self._active.values()]
        texts += [request.tokens for request in self._added.values()]
        most = min(_MOST_AT_ONCE, self.pipeline.most_rows())
        return not texts or (len(texts) < most and sum(map(len, texts)) < self.pipeline.most_held_tokens())

    def add(self, number: int, request: Request) -> None:
        self._added[number] = request

    def abort(self, number: int) -> None:
        self._added.pop(number, None)
        if answer := self._active.pop(number, None):
            if answer.state.error:
                answer.state.cached.free()  # it may hold what is not a number
            self._prefixes.put(answer.state.cached)

    def step(self) -> list[Event]:
        """One pass. A request has no event while its prompt is being read, and leaves the batch with its last."""
        return [*self._start_added(), *self._advance()]

    def run(
        self,
        requests: Iterable[tuple[int, Request]],
        progress: Progress,
        failed: Callable[[int, Exception], None] | None = None,
    ) -> Generator[tuple[int, Output]]:
        """Answer numbered requests, taking each when there is room. One's failure is raised, or given to `failed`."""
        waiting, is_silent, total = iter(requests), True, 0
        try:
            while True:
                while self.has_room() and (entry := next(waiting, None)):
                    self.add(*entry)
                if not self._active and not self._added:
                    return
                events = self._start_added()
                if is_silent:
                    total = self._report(progress)
                events += self._advance()
                if is_silent and events:
                    progress(_READING, total, total)
                    is_silent = False
                for number, event in events:
                    if isinstance(event, Output):
                        yield number, event
                    elif failed:
                        failed(number, event)
                    else:
                        raise event
        finally:
            for number in [*self._added, *self._active]:
                self.abort(number)

    def _reading(self) -> list[RequestState]:
        return [answer.state for answer in self._active.values() if not answer.state.unfed]

    def _report(self, progress: Progress) -> int:
        total = sum(len(state.tokens) for state in self._reading())
        progress(_READING, sum(state.cached.reusable(state.tokens) for state in self._reading()), total)
        return total

    def _start_added(self) -> list[Event]:
        failures: list[Event] = []
        for number, request in list(self._added.items()):
            if request.prompt_scores or not any(_leads(state, request.tokens) for state in self._reading()):
                del self._added[number]
                try:
                    self._start(number, request)
                except Exception as error:
                    failures.append((number, error))
        return failures

    def _start(self, number: int, request: Request) -> None:
        tokens, vocabulary = request.tokens, self.pipeline.vocabulary
        if not tokens or min(tokens) < 0 or max(tokens) >= vocabulary:  # or it would fail the pass for everyone
            raise UsageError(f"a prompt must have one or more tokens, with ids from 0 to {vocabulary - 1}.")
        # A prompt's scores need every token's logits.
        cached = CachedSequence(self.pipeline) if request.prompt_scores else self._prefixes.take(tokens)
        cached.prompt_tokens = len(tokens)
        try:
            self._active[number] = Answer(request, cached, self._decode)
        except BaseException:
            self._prefixes.put(cached)
            raise

    def _advance(self) -> list[Event]:
        if not self._active:
            return []
        reading = {state: len(state.cached) for state in self._reading()}
        advanced = self._decoder.advance([answer.state for answer in self._active.values()], self._restore)
        for state, held in reading.items():
            if not state.error and (state in advanced or len(state.cached) != held):
                self._prefixes.share(state.cached)
        events: list[Event] = []
        for number, answer in list(self._active.items()):
            own = self._events(answer, answer.state in advanced)
            events += [(number, event) for event in own]
            if any(isinstance(event, Exception) or event.completion for event in own):
                self.abort(number)
        return events

    def _restore(self, states: Sequence[RequestState]) -> None:
        """After the KV cache is lost, take what the prefix cache still has on the disk."""
        for state in states:
            if state.prompt_scores is None:
                lost, state.cached = state.cached, self._prefixes.take(state.tokens)
                state.cached.prompt_tokens = lost.prompt_tokens
                state.cached.cached_tokens = min(state.cached.cached_tokens, lost.cached_tokens)
                self._prefixes.put(lost)

    def _events(self, answer: Answer, has_advanced: bool) -> list[Output | Exception]:
        """A failure comes after the tokens before it, and not at all if those complete the answer."""
        state, output = answer.state, None
        if has_advanced and (not state.error or state.prompt_scores is None):
            with state.failing_alone():
                output = answer.take_new(self._load_s)
        if output and state.prompt_scores is not None:
            output, state.prompt_scores = replace(output, prompt_scores=state.prompt_scores), None
        if not state.error or (output and output.completion):
            return [output] if output else []
        return [output, state.error] if output and output.tokens else [state.error]


def _leads(state: RequestState, tokens: list[int]) -> bool:
    """Whether a prompt that is being read has still to read a long stretch that `tokens` start with too."""
    if state.cached.pipeline.is_recurrent and not state.cached.marks:
        return False  # no snapshot of its state will be kept
    stop = state.cached.reusable(state.tokens) + _SHARED_TOKENS
    return len(tokens) > stop and state.tokens[:stop] == tokens[:stop]
