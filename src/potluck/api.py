"""The public Python interface."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, Self, overload

from potluck.data.prompts import Prompt
from potluck.errors import UsageError
from potluck.inference.decoding import Decoder
from potluck.inference.loader import Loaded, Loader
from potluck.inference.scheduler import Answerer, Completion, Request
from potluck.net.membership.preflight import check_invite
from potluck.options import Resources, Size
from potluck.planner.placement import Workload
from potluck.progress import Progress, silent
from potluck.training.callbacks import Callbacks
from potluck.training.options import Options
from potluck.training.run import Trained, Trainer

if TYPE_CHECKING:
    from potluck.pool.client.connect import PoolConnection


def open_loader(
    model: str, resources: Resources, quant: str | None, draft: str, trust_remote_code: bool, progress: Progress,
    adapter: str | None, connection: "PoolConnection | None",
) -> Loader:  # fmt: skip
    if not connection:
        return Loader(model, resources, quant, draft, trust_remote_code, progress, adapter)
    from potluck.pool.client.loader import PoolLoader  # one machine needs no network libraries

    return PoolLoader(connection, resources, quant, draft, trust_remote_code, progress, adapter)


def open_trainer(
    model: str, data: Path, out: Path, options: Options, resources: Resources, trust_remote_code: bool,
    callbacks: Callbacks, connection: "PoolConnection | None",
) -> Trainer:  # fmt: skip
    if not connection:
        return Trainer(model, data.expanduser(), out.expanduser(), options, resources, trust_remote_code, callbacks)
    from potluck.pool.client.trainer import PoolTrainer

    return PoolTrainer(connection, data.expanduser(), out.expanduser(), options, resources, callbacks)


def _meet(pool: str | os.PathLike[str] | None, model: str, resources: contextlib.ExitStack) -> "PoolConnection | None":
    if pool is None:
        return None
    invite, _ = check_invite(os.fspath(pool), for_a_pool=True)
    from potluck.pool.client.connect import connect

    found = connect(invite, model, silent, lambda _: None)
    resources.callback(found.host_client.close)
    return found


def make_request(
    loader: Loader, prompt: Prompt, *, system: str | None = None, raw: bool = False, max_tokens: int | None = None,
    ignore_eos: bool = False, temperature: float | None = None, top_p: float | None = None, top_k: int | None = None,
    stop: str | Sequence[str] = (), seed: int | None = None, tools: Sequence[Mapping[str, Any]] = (),
) -> Request:  # fmt: skip
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if "" in stops:
        raise UsageError("a stop string cannot be empty.")
    if max_tokens is not None and max_tokens < 1:
        raise UsageError(f"max-tokens must be 1 or more, not {max_tokens}.")
    sampling = loader.defaults.resolve(temperature, top_p, top_k, seed)
    tokens = loader.prompter.encode(prompt, system, raw, tools)
    end_tokens = frozenset() if ignore_eos else loader.defaults.end_tokens
    return Request(tokens, raw or not loader.prompter.has_template, sampling, max_tokens, stops, end_tokens)


def answerer_of(loader: Loader, loaded: Loaded, kept: int = 1) -> Answerer:
    return Answerer(Decoder(loaded.pipeline, loaded.drafter), loader.prompter.decode, loaded.load_s, kept)


class Stream(Iterator[str]):
    """The pieces of an answer's text, as they come. `completion` is set once they have all been taken."""

    def __init__(self, events: Generator[tuple[int, str | Completion], None, None]) -> None:
        self.completion: Completion | None = None
        self._events = events

    def __next__(self) -> str:
        _, event = next(self._events)
        if isinstance(event, str):
            return event
        self.completion = event
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Stop generating."""
        self._events.close()


class Model:
    """A loaded model. Make one with `potluck.load`, and close it or use it in a `with` block."""

    def __init__(self, loader: Loader, workload: Workload, progress: Progress) -> None:
        self._loader = loader
        self._loaded = loaded = loader.load(workload)
        self._answerer, self._progress = answerer_of(loader, loaded), progress
        self.placement = MappingProxyType(loaded.residency)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Answer a string (one user turn) or a list of chat messages, piece by piece.

        Options: `system`, `raw`, `max_tokens`, `ignore_eos`, `temperature`, `top_p`, `top_k`, `stop` and `seed`.
        What a prompt shares with the previous one and its answer is not computed again.
        """
        return self._stream(make_request(self._loader, prompt, **options))

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Like `stream`, but wait for the whole answer. A list of prompts shares each pass, and gives a list."""
        single = isinstance(prompt, str) or any(isinstance(item, Mapping) for item in prompt)
        requests = [make_request(self._loader, one, **options) for one in ([prompt] if single else prompt)]
        completions = dict(self._completions(enumerate(requests)))
        return completions[0] if single else [completions[index] for index in range(len(requests))]

    def close(self) -> None:
        self._loaded.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _stream(self, request: Request) -> Stream:
        return Stream(self._answerer.answer([(0, request)], self._progress))

    def _completions(self, requests: Iterable[tuple[int, Request]]) -> Iterator[tuple[int, Completion]]:
        """In the order in which they finish."""
        events = self._answerer.answer(requests, self._progress)
        return ((index, event) for index, event in events if isinstance(event, Completion))


def load(
    model: str | os.PathLike[str], *, ram: Size | None = None, vram: Size | list[Size] | None = None,
    device: str = "auto", threads: int | None = None, quant: str | None = None,
    draft: str | os.PathLike[str] = "auto", adapter: str | os.PathLike[str] | None = None,
    pool: str | os.PathLike[str] | None = None, trust_remote_code: bool = False,
) -> Model:  # fmt: skip
    """Load a model by its Hugging Face name or folder. `ram` limits the peak resident size of this whole process."""
    resources = Resources.parse(ram, vram, device, threads)
    folder = None if adapter is None else os.fspath(adapter)
    with contextlib.ExitStack() as failing:
        connection = _meet(pool, name := os.fspath(model), failing)
        loader = open_loader(name, resources, quant, os.fspath(draft), trust_remote_code, silent, folder, connection)
        loaded = Model(loader, Workload(), silent)
        failing.pop_all()
    return loaded


def train(
    model: str | os.PathLike[str], data: str | os.PathLike[str], out: str | os.PathLike[str], *,
    ram: Size | None = None, vram: Size | list[Size] | None = None, device: str = "auto", threads: int | None = None,
    pool: str | os.PathLike[str] | None = None, trust_remote_code: bool = False,
    on_step: Callable[[Mapping[str, Any]], None] | None = None, **options: Any,
) -> Trained:  # fmt: skip
    """Train into the folder `out`, or go on with the run that is there.

    The options are those of `potluck train`, such as `method="full"`, `batch_size=4` or `shuffle=False`.
    `on_step` gets each step's line of `metrics.jsonl`.
    """
    resources, chosen, callbacks = Resources.parse(ram, vram, device, threads), Options(**options), Callbacks(on_step)
    with contextlib.ExitStack() as connections:
        connection = _meet(pool, name := os.fspath(model), connections)
        return open_trainer(
            name, Path(data), Path(out), chosen, resources, trust_remote_code, callbacks, connection
        ).train()
