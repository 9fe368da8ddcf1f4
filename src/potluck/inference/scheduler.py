"""The scheduler: it admits requests to the batch, and ends them."""

from collections.abc import Generator, Iterable

from potluck.inference.answer import Answer, Decode
from potluck.inference.decoding import Decoder
from potluck.inference.prefix_cache import PrefixCache
from potluck.inference.request import Output, Request
from potluck.progress import Progress, silent

_MOST_AT_ONCE = 32


class Scheduler:
    """Continuous batching of numbered requests. Several schedulers may take turns with one decoder."""

    def __init__(self, decoder: Decoder, prefixes: PrefixCache, decode: Decode, load_s: float) -> None:
        self.pipeline = decoder.pipeline
        self._decoder, self._prefixes, self._decode, self._load_s = decoder, prefixes, decode, load_s
        self._active: dict[int, Answer] = {}

    def has_room(self) -> bool:
        held = sum(len(answer.state.tokens) for answer in self._active.values())
        most = min(_MOST_AT_ONCE, self.pipeline.most_rows())
        return not self._active or (len(self._active) < most and held < self.pipeline.most_held_tokens())

    def add(self, number: int, request: Request) -> None:
        self._active[number] = Answer(request, self._prefixes.take(request.tokens), self._decode)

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
