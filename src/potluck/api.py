"""The public Python interface."""

import contextlib
import os
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType, TracebackType
from typing import Any, Literal, Self

from potluck.data.prompts import Prompt
from potluck.data.textstream import TextStream
from potluck.errors import UsageError
from potluck.generation.decoding import Context, decode
from potluck.generation.sampling import Sampling
from potluck.loading import Loader
from potluck.memory.process import peak_resident_bytes
from potluck.planner.placement import Workload
from potluck.progress import Progress, silent
from potluck.resources import Resources, Size

_SPACING_TOKENS = 8  # of a raw prompt, enough to decide how its continuation is spelled


@dataclass(frozen=True)
class Completion:
    """A finished answer and what it cost."""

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
class Request:
    """A prompt and its options, checked and ready to run."""

    tokens: list[int]
    continues: bool  # whether the answer carries on the prompt's own text
    sampling: Sampling
    max_tokens: int | None
    stops: tuple[str, ...]
    end_tokens: frozenset[int]


def make_request(
    loader: Loader, prompt: Prompt, *, system: str | None = None, raw: bool = False, max_tokens: int | None = None,
    ignore_eos: bool = False, temperature: float | None = None, top_p: float | None = None, top_k: int | None = None,
    stop: str | Sequence[str] = (), seed: int | None = None,
) -> Request:  # fmt: skip
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if "" in stops:
        raise UsageError("a stop string cannot be empty.")
    if max_tokens is not None and max_tokens < 1:
        raise UsageError(f"max-tokens must be 1 or more, not {max_tokens}.")
    sampling = loader.defaults.resolve(temperature, top_p, top_k, seed)
    tokens = loader.prompter.encode(prompt, system, raw)
    end_tokens = frozenset() if ignore_eos else loader.defaults.end_tokens
    return Request(tokens, raw or not loader.prompter.has_template, sampling, max_tokens, stops, end_tokens)


class Stream(Iterator[str]):
    """The pieces of an answer's text, as they come. `completion` is set once they have all been taken."""

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self.completion: Completion | None = None
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise

    def close(self) -> None:
        """Stop generating."""
        self._pieces.close()


class Model:
    """A loaded model. Make one with `potluck.load`, and close it or use it in a `with` block."""

    def __init__(self, loader: Loader, workload: Workload, progress: Progress) -> None:
        self._loader, self._progress = loader, progress
        self._loaded = loader.load(workload)
        self._idle: list[Context] = []  # the last answer's, in case the next prompt starts the same way
        self.placement = MappingProxyType(self._loaded.placement)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Answer a string (one user turn) or a list of chat messages, piece by piece.

        Options: `system`, `raw`, `max_tokens`, `ignore_eos`, `temperature`, `top_p`, `top_k`, `stop` and `seed`.
        What a prompt shares with the previous one and its answer is not computed again.
        """
        return Stream(self._answer(make_request(self._loader, prompt, **options)))

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Like `stream`, but wait for the whole answer."""
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        assert stream.completion
        return stream.completion

    def close(self) -> None:
        self._loaded.chain.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _answer(self, request: Request) -> Generator[str, None, Completion]:
        chain, prompt = self._loaded.chain, request.tokens
        limits = (request.max_tokens, chain.context and chain.context - len(prompt))
        limit = min((limit for limit in limits if limit), default=None)
        text = TextStream(
            self._loader.prompter.decode, request.stops, prompt[-_SPACING_TOKENS:] if request.continues else ()
        )
        passes, bytes_read = chain.passes, chain.bytes_read
        pieces, tokens, times = [], [], [time.perf_counter()]
        with self._context() as context:
            for token in decode(context, prompt, request.sampling, self._progress):
                tokens.append(token)
                times.append(time.perf_counter())
                if token not in request.end_tokens and (piece := text.push(token)):
                    pieces.append(piece)
                    yield piece
                if token in request.end_tokens or text.stopped or len(tokens) == limit:
                    break
        if piece := text.finish():
            pieces.append(piece)
            yield piece
        return Completion(
            text="".join(pieces),
            token_ids=tokens,
            finish_reason="stop" if text.stopped or tokens[-1] in request.end_tokens else "length",
            prompt_tokens=len(prompt),
            load_s=self._loaded.load_s,
            first_token_s=times[1] - times[0],
            decode_tokens_per_s=(len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
            passes=chain.passes - passes,
            bytes_read=chain.bytes_read - bytes_read,
            peak_ram_bytes=peak_resident_bytes(),
        )

    @contextlib.contextmanager
    def _context(self) -> Iterator[Context]:
        """Answers that overlap get a sequence each, and the last to end keeps its own."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self._loaded.chain)
        try:
            yield context
        finally:
            older, self._idle = self._idle, [context]
            for other in older:
                other.free()


def load(
    model: str | os.PathLike[str], *, ram: Size | None = None, vram: Size | list[Size] | None = None,
    device: str = "auto", threads: int | None = None, trust_remote_code: bool = False,
) -> Model:  # fmt: skip
    """Load a model by its Hugging Face name or folder. `ram` limits the peak resident size of this whole process."""
    resources = Resources.parse(ram, vram, device, threads)
    return Model(Loader(os.fspath(model), resources, trust_remote_code, silent), Workload(), silent)
