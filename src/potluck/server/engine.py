"""The scheduler's thread, with continuous batching: requests that are waiting when a pass ends join the next."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from potluck.inference.request import Output, Request
from potluck.inference.scheduler import Scheduler
from potluck.server.monitor import Monitor

_MOST_WAITING, _MOST_WAITING_TOKENS = 64, 500_000
_WAKE_S = 0.25  # on Windows, Ctrl-C does not end a wait
Emit = Callable[[int, Output | Exception], None]  # the int is the request's index in its ticket


class QueueFull(Exception):
    pass


@dataclass(eq=False)
class Ticket:
    emit: Emit
    cancelled: bool = False


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self.monitor = Monitor(scheduler.pipeline)
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._waiting: deque[tuple[Ticket, int, Request]] = deque()
        self._active: dict[int, tuple[Ticket, int]] = {}

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of running and of waiting requests."""
        return len(self._active), len(self._waiting)

    def submit(self, requests: Sequence[Request], emit: Emit) -> Ticket:
        with self._changed:
            tokens = sum(len(entry[2].tokens) for entry in self._waiting)
            if len(self._waiting) + len(requests) > _MOST_WAITING or tokens > _MOST_WAITING_TOKENS:
                raise QueueFull
            ticket = Ticket(emit)
            self._waiting += ((ticket, place, request) for place, request in enumerate(requests))
            self._changed.notify()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        with self._changed:
            ticket.cancelled = True
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not ticket)

    def run(self, complain: Callable[[Exception], None]) -> NoReturn:
        while True:
            try:
                self._step(complain)
            except Exception as error:  # it ends the answers that shared the pass, and the server goes on
                complain(error)
                for number, (ticket, place) in list(self._active.items()):
                    self._drop(number)
                    ticket.emit(place, error)

    def _step(self, complain: Callable[[Exception], None]) -> None:
        for number in [number for number, (ticket, _) in self._active.items() if ticket.cancelled]:
            self._drop(number)
        if not self._active and not self._waiting:
            self.monitor.refresh()
        with self._changed:
            while not self._active and not self._waiting:
                self._changed.wait(_WAKE_S)
            while self._waiting and self._scheduler.has_room():
                ticket, place, request = self._waiting.popleft()
                number = next(self._numbers)
                self._active[number] = ticket, place
                self._scheduler.add(number, request)
        before = self.monitor.counters()
        only_decodes = not self._scheduler.is_reading  # a pass with a prompt in it would understate the speed
        events = self._scheduler.step()
        tokens = sum(event.tokens for _, event in events if isinstance(event, Output))
        self.monitor.record(before, tokens if only_decodes else 0)
        for number, event in events:
            ticket, place = self._active[number]
            if isinstance(event, Exception):
                complain(event)
            if isinstance(event, Exception) or event.completion:
                del self._active[number]
            ticket.emit(place, event)

    def _drop(self, number: int) -> None:
        del self._active[number]
        self._scheduler.abort(number)
