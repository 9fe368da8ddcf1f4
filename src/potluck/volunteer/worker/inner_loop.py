"""DiLoCo's inner loop, on a volunteer's main thread: take a task, train, and hand the update to another thread."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from potluck.data import tokenfile
from potluck.data.examples import Example
from potluck.errors import PotluckError, StateLostError
from potluck.net.membership.messages import expect
from potluck.net.membership.shift import Shift
from potluck.net.transport.message import ProtocolError
from potluck.updates.update_file import Header
from potluck.volunteer import inner_rules
from potluck.volunteer.messages import AskTask, Assignment, Brief, Delivery
from potluck.volunteer.slices import Slice, sizes_in
from potluck.volunteer.tasks import may_step
from potluck.volunteer.transfer import receive_file
from potluck.volunteer.update_filter import MOST_LATE
from potluck.volunteer.worker.fetcher import Fetcher
from potluck.volunteer.worker.group_merger import GroupMerger
from potluck.volunteer.worker.lean_base import LeanBase
from potluck.volunteer.worker.remote import RemoteLayers
from potluck.volunteer.worker.sender import Sender
from potluck.volunteer.worker.session import Session, Sessions
from potluck.volunteer.worker.strength import Share, fit_uplink

_MOST_OVERFLOWS = 3  # in a row
_NOTE_EVERY_S = 30.0
_TIMED_UPLOADS = 2  # that must all be slow, before it asks for a smaller share


@dataclass
class InnerLoop:
    fetcher: Fetcher
    sessions: Sessions
    share: Share
    brief: Brief
    folder: Path
    note: Callable[[str], None]
    shift: Shift
    merger: GroupMerger | None = None
    pool: RemoteLayers | None = None

    def __post_init__(self) -> None:
        self._connection = self.fetcher.connection
        self._version, self._base = -1, ""  # of the base under the weights
        self._steps, self._step_s = 0, 0.0
        self._overflows = 0
        self._sending: str | None = None
        self._sent_round = -1
        self._up_rates = [math.inf] * _TIMED_UPLOADS  # of its last updates
        self._noted_at = -math.inf
        self._has_task = self._has_unsent = False
        self._merging: dict[int, int | None] = {}  # the fragment of each round whose result its weights lack
        self.shift.finish_first(lambda: self._has_task or self._has_unsent or bool(self._sending))

    def run(self) -> None:
        """Train until the connection raises `Ended` or a failure."""
        task = None if self.share.is_whole else self._first_task()
        while True:
            try:
                task = self._train_slice(task)
            except StateLostError as error:  # of a pool. The host deals the unfinished task's batches again
                self.note(f"Interrupted ({error}). Going on from the latest round when the pool is ready.")
                task, self._has_task, self._has_unsent = None, False, False

    def _first_task(self) -> Assignment:
        self.note("Ready. Training begins with the first task from the host.")
        return self._connection.persist(self._ask)

    def _train_slice(self, task: Assignment | None) -> Assignment:
        """Train for as long as the tasks have this one's slice, and return the first that has another.

        Without a task it is the whole model. A slice changes only here, when all its steps have been sent.
        """
        slice = task.slice if task else None
        with self._opened(slice) as session:
            task = task or self._first_task()
            while task.slice == slice:
                losses, tokens = self._train(session, task)
                if losses:
                    self._send(session, task, losses, tokens)
                    self._heed_uplink(task)
                elif self._connection.news.called > task.round > self.fetcher.version + 1:
                    self._note_seldom(
                        f"Round {task.round + 1:,} ended before this machine had caught up with the others. If that "
                        "keeps happening, its download or its disk is too slow for this run."
                    )
                task = self._connection.persist(self._ask)
        return task

    @contextlib.contextmanager
    def _opened(self, slice: Slice | None) -> Iterator[Session]:
        self._version, self._steps, self._has_unsent = -1, 0, False
        if slice and not self.fetcher.lean:
            self.fetcher.go_lean(LeanBase(self.sessions.lean_layout))
        with contextlib.ExitStack() as stack:
            with self.fetcher.latest() if slice else contextlib.nullcontext():
                session = stack.enter_context(self.sessions.open(slice))
            if slice:
                self.note(f"Training {self.sessions.units.describe(slice)}.")
            yield session

    def _heed_uplink(self, task: Assignment) -> None:
        cycle_s = self.brief.fragments * task.steps * self._step_s
        share = fit_uplink(self.brief, self.share, max(self._up_rates), cycle_s)
        if share != self.share:
            self.share = share
            self.note(f"From now on this machine trains {share} of the model, {share.reason}.")

    def _ask(self) -> Assignment:
        self._has_task = False
        self._connection.wait(lambda: self._has_unsent or not self.shift.is_over)  # or else until it raises `Resting`
        with self._connection.asking("task") as link:
            holding = (self._sending,) if self._sending else ()
            link.send(AskTask(holding=holding, step_s=self._step_s, share=self.share.fraction))
            while not (envelope := link.inbox.poll(0.2)):
                self._connection.check()
            task = expect(envelope.message, Assignment)
            if task.examples > task.steps * self.brief.batch_size or task.tokens > task.examples * self.brief.longest:
                raise ProtocolError("it sent too much data")
            if (task.fragment or 0) >= self.brief.fragments:
                raise ProtocolError("it asked for a fragment that the run does not have")
            if not self.share.allows(self.sessions.units.sizes, task.slice):
                raise PotluckError(f"the host has dealt a slice that is not {self.share} of the model.")
            receive_file(link, self.folder / tokenfile.ENDS, 8 * task.examples)
            receive_file(link, self.folder / tokenfile.TOKENS, 4 * task.tokens)
        self._has_task, self._merging[task.round] = True, task.fragment
        return task

    def _train(self, session: Session, task: Assignment) -> tuple[list[float], int]:
        brief, size, learner = self.brief, self.brief.batch_size, session.weights.learner
        examples = tokenfile.TokenFile(self.folder, task.examples, task.tokens)
        losses, tokens = list[float](), 0
        for done in range(task.examples // size):
            self._connection.wait(partial(self._may_go_on, task, done))
            if self._must_stop(task, done):
                break
            batch = [self._checked(examples, index) for index in range(done * size, (done + 1) * size)]
            with self._rebased(session) as has_base:
                if not has_base:
                    break
                start = time.perf_counter()
                loss, norm = learner.learn(batch, int(task.id, 16) + done)
            if not math.isfinite(loss + norm):
                self._start_over(session)
                return [], 0
            self._steps += 1
            place = min(brief.steps - 1, task.first + done * task.stride)
            schedule = brief.options.lr_scheduler
            rate = brief.lr * inner_rules.rate_factor(schedule, place, brief.warmup_steps, brief.steps, task.volunteers)
            momentum = inner_rules.muon_momentum(brief.fragments * task.steps, task.volunteers)
            learner.apply(self._steps, rate, norm, momentum)
            session.replica.has_progress = True
            losses.append(loss)
            tokens += sum(map(len, batch))
            self._step_s += (time.perf_counter() - start - self._step_s) / min(self._steps, 8)
        return losses, tokens

    def _must_stop(self, task: Assignment, done: int) -> bool:
        """At the end of a shift, unsent fragments need one more update, and that needs a step."""
        is_leaving = self._is_leaving() if done else self.shift.is_over and not self._has_unsent
        return is_leaving or self._connection.news.called > task.round

    def _is_leaving(self) -> bool:
        """Whether this machine is about to rest, or a member of its pool was at the last step."""
        return self.shift.is_over or bool(self.pool and self.pool.is_member_leaving())

    def _may_go_on(self, task: Assignment, done: int) -> bool:
        version = self.fetcher.version
        over = self._must_stop(task, done)
        return over or (version >= 0 and may_step(task.round, task.steps, task.ahead, done, version))

    def _checked(self, examples: tokenfile.TokenFile, index: int) -> Example:
        if 1 < examples.length(index) <= self.brief.longest:
            one = examples[index]
            if one.tokens.max() < self.sessions.vocabulary and one.trained[1:].any():
                return one
        raise PotluckError("the host has sent data that does not fit the model.")

    @contextlib.contextmanager
    def _rebased(self, session: Session) -> Iterator[bool]:
        """Put the weights on the latest base, and say whether there is one to train on.

        A slice's frozen weights are read from the base itself, so that stays as it is inside the `with`.
        """
        if not session.ranges and self.fetcher.version <= self._version:
            yield True
            return
        with self.fetcher.latest() as generation:
            if generation and generation.version > self._version:
                changed = self._changed_up_to(generation.version)
                self._version, self._base = generation.version, generation.base.name
                lacks_sent = generation.version <= self._sent_round
                session.rebase(self.fetcher.store.folder / self._base, self.fetcher.lean, lacks_sent, changed)
            if session.ranges:
                yield generation is not None
                return
        yield self._version >= 0

    def _changed_up_to(self, version: int) -> set[str] | None:
        """The tensors in which this base may differ from the one under the weights. None is all."""
        numbers = [self._merging.get(round) for round in range(self._version, version)]
        self._merging = {round: number for round, number in self._merging.items() if round >= version}
        if None in numbers:
            return None
        return {name for number in numbers for name in self.sessions.fragments.sizes(number)}

    def _start_over(self, session: Session) -> None:
        self._overflows += 1
        self._version = -1
        if self._overflows >= _MOST_OVERFLOWS:
            raise PotluckError("the loss keeps coming out as not finite on this machine. Try --device cpu.")
        session.weights.pipeline.discard()
        session.replica.has_progress = self._has_unsent = False

    def _send(self, session: Session, task: Assignment, losses: list[float], tokens: int) -> None:
        connection, path = self._connection, self.folder / "update.safetensors"
        connection.wait(lambda: not self._sending)
        is_leaving = self._is_leaving()
        ranges = self.sessions.fragments.sent(session.ranges, None if is_leaving else task.fragment)
        sizes = sizes_in(ranges) if ranges else session.weights.moving
        with self._rebased(session):
            session.replica.send(path, Header(self._base, {task.id: tokens}), sizes)
        self._sending, self._sent_round, self._has_unsent = task.id, task.round, session.replica.has_progress
        self._overflows = 0
        loss = min(1e4, max(0.0, sum(losses) / len(losses)))
        delivery = Delivery(
            task=task.id,
            steps=len(losses),
            version=self._version,
            loss=loss,
            size_bytes=path.stat().st_size,
            groups=not is_leaving,  # a group would keep it until the round ends
            whole=is_leaving,
        )
        sender = Sender(connection, self.merger, delivery, path, sizes, self._base, self._note_up_rate)
        connection.start(partial(self._deliver, sender, task))
        session.replica.keep(path, inner_rules.kept_share(task.volunteers))
        self._note_seldom(
            f"Round {task.round + 1:,} of {max(connection.news.rounds, task.round + 1):,}: {tokens:,} tokens, loss "
            f"{loss:.3f}. Tokens accepted so far: {connection.news.tokens:,}."
        )

    def _note_seldom(self, text: str) -> None:
        if time.monotonic() > self._noted_at + _NOTE_EVERY_S:
            self._noted_at = time.monotonic()
            self.note(text)

    def _deliver(self, sender: Sender, task: Assignment) -> None:
        self._connection.persist(sender.attempt)
        if self._connection.news.version > task.round + MOST_LATE:
            self.note(
                f"The update for round {task.round + 1:,} came too late to be used. If that keeps happening, this "
                f"machine's steps ({self._step_s:,.1f} s each) or its upload are too slow for this run."
            )
        self._sending = None
        self._connection.wake()

    def _note_up_rate(self, rate: float) -> None:
        self._up_rates = [*self._up_rates[1:], rate]
