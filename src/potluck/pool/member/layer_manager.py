"""Bringing a member's layers in line with the host's orders, and letting clients at them."""

import contextlib
import gc
import hmac
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from potluck.backends.cpu.jit import rest_threads
from potluck.errors import PotluckError, ReadError, StateLostError, UsageError, first_line
from potluck.memory.process import trim_heap
from potluck.net.membership.joining import Guest
from potluck.net.membership.messages import Refusal
from potluck.net.membership.mirror import Mirror
from potluck.net.transport.message import LinkError, Message
from potluck.net.transport.stream import Stream
from potluck.options import Resources
from potluck.planner.machine import Machine
from potluck.pool.files import PoolFiles
from potluck.pool.member.learning import TrainingSession
from potluck.pool.member.serving import InferenceSession, LoadedLayers
from potluck.pool.member.session import Session
from potluck.pool.member.worker import Worker
from potluck.pool.messages import Attach, Open, Orders, Report
from potluck.progress import Progress, Reporter, silent
from potluck.units import format_size


@dataclass(frozen=True)
class _Goal:
    mirror: Mirror
    layers: tuple[int, int] | None
    training: bool


class _Superseded(Exception):
    """The work at hand is for orders that no longer hold."""


class LayerManager:
    def __init__(self, guest: Guest, worker: Worker, resources: Resources, reporter: Reporter) -> None:
        self._dialer, self._folder, self._worker = guest.dialer, guest.folder, worker
        self._progress, self._note = reporter.progress, reporter.note
        self._resources = replace(resources, own_process=False)  # the peak so far was checked at the start
        self._changed = threading.Condition()
        self._orders: tuple[Mirror, Orders] | None = None
        self._reached: _Goal | None = None
        self._fetched: _Goal | None = None
        self._served: LoadedLayers | None = None
        self._sessions: dict[str, Session] = {}
        self._done, self._problem = 0.0, ""

    def follow(self, mirror: Mirror, orders: Orders) -> None:
        with self._changed:
            for session in list(self._sessions.values()) if self._orders and self._orders[1].key != orders.key else ():
                session.close()
            self._orders = mirror, orders
            self._changed.notify_all()

    def let_go(self, mirror: Mirror) -> None:
        """Return once nothing of an earlier model is held."""
        self.follow(mirror, Orders(key=secrets.token_hex(16)))
        while self._reached != self._goals()[0]:
            time.sleep(0.05)

    def report(self, mirror: Mirror) -> Report:
        reached, fetched = (one if one and one.mirror is mirror else None for one in (self._reached, self._fetched))
        return Report(
            loaded=reached.layers if reached else None, training=bool(reached and reached.training),
            fetched=fetched.layers if fetched else None, done=round(self._done, 2),
            problem="" if reached else self._problem,
        )  # fmt: skip

    def run(self) -> None:
        """On a thread of its own, so that the layers that are loaded go on serving while others are fetched."""
        complaint = ""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._orders and self._goals() != (self._reached, self._fetched))
                to_load, to_fetch = self._goals()
            try:
                if to_load != self._reached:
                    self._load(to_load)
                else:
                    self._fetch(to_fetch, partial(self._still, to_load, to_fetch))
                    self._fetched = to_fetch
                self._problem = ""
            except _Superseded:
                pass
            except LinkError as error:
                if complaint != (complaint := f"Trying again: {error}"):
                    self._note(complaint)
                self._problem = str(error).partition(". ")[0][:1000]
                time.sleep(1)
            finally:
                self._done = 0.0
                self._progress("", 1, 1)

    def handle(self, stream: Stream, first: Message) -> None:
        if stream.peer == self._dialer.invite.identity:
            stream.now_relayed()
        if isinstance(first, Attach) and (session := self._sessions.get(first.token)):
            session.attach(stream)
        elif isinstance(first, Open):
            self._admit(stream, first)

    def _goals(self) -> tuple[_Goal, _Goal]:
        assert self._orders
        mirror, orders = self._orders
        return _Goal(mirror, orders.load, orders.training and bool(orders.load)), _Goal(mirror, orders.fetch, False)

    def _still(self, *goals: _Goal) -> bool:
        return self._goals()[: len(goals)] == goals

    def _load(self, goal: _Goal) -> None:
        with self._changed:
            self._reached = None
        self._end_sessions()
        self._worker.call(self._unload)
        if files := self._fetch(goal, wanted := partial(self._still, goal)):
            layers = f"layers {files.layers[0]}-{files.layers[-1]}"
            if goal.training:
                self._note(f"Training {layers}.")
            else:
                quant, progress = goal.mirror.description.quant, partial(self._advance, wanted)
                self._served = self._worker.call(lambda: LoadedLayers(self._machine(), files, quant, progress))
                places = [f"{format_size(size)} ({place})" for place, size in self._served.residency.items()]
                self._note(f"Holding {layers}: {', '.join(places)}.")
        else:
            self._note("Standing by: the pool has no layers for this machine now.")
        self._reached = goal

    def _fetch(self, goal: _Goal, wanted: Callable[[], bool]) -> PoolFiles | None:
        if not goal.layers:
            return None
        files = self._files(goal, partial(self._advance, wanted))
        files.compile(goal.mirror.description.quant)
        files.sources(goal.mirror.description.quant)
        rest_threads()
        return files

    def _files(self, goal: _Goal, progress: Progress) -> PoolFiles:
        assert goal.layers
        goal.mirror.fetch_settings(False, progress)
        files = PoolFiles(goal.mirror, range(*goal.layers), progress)
        files.fetch()
        return files

    def _advance(self, wanted: Callable[[], bool], task: str, done: int, total: int) -> None:
        if not wanted():
            raise _Superseded
        self._done, self._problem = min(1.0, done / max(1, total)), "" if done else self._problem
        self._progress(task, done, total)

    def _machine(self) -> Machine:
        gc.collect()  # a model's modules hold each other
        trim_heap()
        return Machine(self._resources)

    def _unload(self) -> None:
        if self._served:
            self._served.pipeline.close()
        self._served = None

    def _end_sessions(self) -> None:
        for session in (sessions := list(self._sessions.values())):
            session.close()
        for session in sessions:
            session.ended.wait()

    def _admit(self, stream: Stream, request: Open) -> None:
        with self._changed:
            goal, served = self._reached, self._served
            if not self._orders or not hmac.compare_digest(request.key, self._orders[1].key):
                refusal = "it does not know this client"
            elif not goal or goal.layers != request.layers or goal.training != request.training:
                refusal = "it does not hold those layers"
            elif len(self._sessions) >= (served.most_clients if served else 1):
                refusal = "it has as many clients as its memory allows"
                for older in list(self._sessions.values()) if goal.training else ():
                    older.close()  # the trainer has come back
            else:
                refusal, session = "", Session(stream, self._dialer)
                self._sessions[session.token] = session
        if refusal or not goal:
            return stream.end_with(Refusal(reason=refusal))
        try:
            if served:
                InferenceSession(served, session, self._worker).serve()
            else:
                files = partial(self._files, goal, silent)
                TrainingSession(session, self._worker, files, self._machine, self._folder / "training").serve()
        except Exception as error:  # whatever a client brings about ends its own session, and no other
            with contextlib.suppress(LinkError):
                session.client.end_with(_refusal(error))
            if isinstance(error, ReadError):  # every client would meet it, so the layers must move
                self._worker.fail(error)
        finally:
            session.close()
            del self._sessions[session.token]
            session.ended.set()
        return None


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, LinkError | StateLostError | ReadError):
        return Refusal(reason=str(error)[:1000])
    reason = str(error)[:1000] if isinstance(error, PotluckError) else f"{type(error).__name__}: {first_line(error)}."
    return Refusal(reason=reason, kind="mistake" if isinstance(error, UsageError) else "failure")
