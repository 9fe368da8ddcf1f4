"""What a dialect gives the server, and what it may ask of it. A dialect only converts."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from potluck.server.api_error import ApiError
from potluck.server.dialects.events import Event, Json
from potluck.server.dialects.query import Query

Parsed = TypeVar("Parsed", bound=BaseModel)


@dataclass(frozen=True)
class ModelFacts:
    name: str
    family: str  # transformers' `model_type`
    context: int | None
    size_bytes: int  # of its weights
    template: str | None
    takes_tools: bool
    reasons: bool


@dataclass(frozen=True)
class Start:
    """What is known of a reply before it runs."""

    model: str
    prompt_tokens: Sequence[int]  # for each choice


class Writer(ABC):
    """Writes one reply: as `whole`, or as the lines of `opening`, of `write` for each event, and of `closing`."""

    media_type: ClassVar[str] = "text/event-stream"
    most_scores: ClassVar[int] = 30_000  # log-probabilities in one piece. Each takes up to a kilobyte to write

    def opening(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def write(self, event: Event) -> Iterable[str]: ...

    def closing(self) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return ": working\n\n"

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[str]:
        """What ends a stream in place of `closing`."""

    @abstractmethod
    def whole(self, answers: Sequence[Event]) -> Json:
        """`answers` has one event for each choice, with all its parts and its end."""


class Body(BaseModel):
    """A request's JSON. To refuse it, raise ValueError in a validator, or UsageError or ApiError in `query`."""

    takes_token_ids: ClassVar[bool] = False  # if so, numbers in lists do not count against the limit on values

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def writer(self, start: Start) -> Writer:
        """The writer should not keep the body, which is large."""


class Service(Protocol):
    """All but `name` and `read` raise a 503 while the model loads."""

    name: str

    @property
    def facts(self) -> ModelFacts: ...

    async def read(self, request: Request, kind: type[Parsed]) -> Parsed: ...

    async def answer(self, request: Request, kind: type[Body]) -> Response: ...

    async def count(self, request: Request, kind: type[Body]) -> int:
        """The tokens of a body's chat, which is not run, and may be too long to run."""


@dataclass(frozen=True)
class Dialect:
    claims: Callable[[str, Headers], bool]  # whether a request with that path and those headers is in this dialect
    routes: Callable[[Service], list[Route]]
    error_body: Callable[[ApiError], Json]


def sse(value: Json, event: str | None = None) -> str:
    """One server-sent event."""
    data = f"data: {json.dumps(value)}\n\n"
    return f"event: {event}\n{data}" if event else data


def ndjson(value: Json) -> str:
    return f"{json.dumps(value)}\n"
