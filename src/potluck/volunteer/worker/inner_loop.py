"""DiLoCo's inner loop, on a volunteer's main thread: take a task, train, and hand the update to another thread."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from potluck.data import tokenfile
from potluck.data.examples import Example
from potluck.errors import PotluckError
from potluck.net.membership.messages import Done, Refusal, expect
from potluck.net.transport.message import LinkError, ProtocolError
from potluck.training.optim.optimizers import rate_factor
from potluck.updates.update_file import Header
from potluck.volunteer.messages import AskTask, Assignment, Brief, Delivery
from potluck.volunteer.replica import Replica
from potluck.volunteer.rounds import may_step
from potluck.volunteer.transfer import receive_file, send_file
from potluck.volunteer.weights import LearnerWeights
from potluck.volunteer.worker.fetcher import Fetcher

_MOST_OVERFLOWS = 3  # in a row
_NOTE_EVERY_S = 30.0


@dataclass
class InnerLoop:
    fetcher: Fetcher
    weights: LearnerWeights
    replica: Replica
    brief: Brief
    vocabulary: int
    folder: Path
    note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._connection = self.fetcher.connection
        self._version, self._base = -1, ""  # of the base under the weights
        self._steps, self._step_s = 0, 0.0
        self._overflows = 0
        self._sending: str | None = None
        self._noted_at = -math.inf

    def run(self) -> None:
        """Train until the connection raises `Ended` or a failure."""
        while True:
            task = self._connection.persist(self._ask)
            losses, tokens = self._train(task)
            if losses:
                self._send(task, losses, tokens)

    def _ask(self) -> Assignment:
        with self._connection.asking("task") as link:
            link.send(AskTask(holding=(self._sending,) if self._sending else (), step_s=self._step_s))
            while not (envelope := link.inbox.poll(0.2)):
                self._connection.check()
            task = expect(envelope.message, Assignment)
            if task.examples > task.steps * self.brief.batch_size or task.tokens > task.examples * self.brief.longest:
                raise ProtocolError("it sent too much data")
            receive_file(link, self.folder / tokenfile.ENDS, 8 * task.examples)
            receive_file(link, self.folder / tokenfile.TOKENS, 4 * task.tokens)
        return task

    def _train(self, task: Assignment) -> tuple[list[float], int]:
        brief, size, learner = self.brief, self.brief.batch_size, self.weights.learner
        examples = tokenfile.TokenFile(self.folder, task.examples, task.tokens)
        losses, tokens = list[float](), 0
        for done in range(task.examples // size):
            self._connection.wait(partial(self._may_go_on, task, done))
            if self._connection.news.called > task.round:
                break
            self._rebase()
            start = time.perf_counter()
            batch = [self._checked(examples, index) for index in range(done * size, (done + 1) * size)]
            loss, norm = learner.learn(batch, int(task.id, 16) + done)
            if not math.isfinite(loss + norm):
                self._start_over()
                return [], 0
            self._steps += 1
            place = min(brief.steps - 1, task.first + done * task.stride)
            rate = brief.lr * rate_factor(brief.options.lr_scheduler, place, brief.warmup_steps, brief.steps)
            learner.apply(self._steps, rate, norm)
            self.replica.has_progress = True
            losses.append(loss)
            tokens += sum(map(len, batch))
            self._step_s += (time.perf_counter() - start - self._step_s) / min(self._steps, 8)
        return losses, tokens

    def _may_go_on(self, task: Assignment, done: int) -> bool:
        version = self.fetcher.version
        over = self._connection.news.called > task.round
        return over or (version >= 0 and may_step(task.round, task.steps, task.ahead, done, version))

    def _checked(self, examples: tokenfile.TokenFile, index: int) -> Example:
        if 1 < examples.length(index) <= self.brief.longest:
            one = examples[index]
            if one.tokens.max() < self.vocabulary and one.trained[1:].any():
                return one
        raise PotluckError("the host has sent data that does not fit the model.")

    def _rebase(self) -> None:
        if self.fetcher.version > self._version:
            with self.fetcher.latest() as generation:
                if generation:
                    self._version, self._base = generation.version, generation.base.name
                    self.replica.rebase(self.fetcher.store.folder / self._base)

    def _start_over(self) -> None:
        self._overflows += 1
        self._version = -1
        if self._overflows >= _MOST_OVERFLOWS:
            raise PotluckError("the loss keeps coming out as not finite on this machine. Try --device cpu.")
        self.weights.pipeline.discard()
        self.replica.has_progress = False

    def _send(self, task: Assignment, losses: list[float], tokens: int) -> None:
        connection, path = self._connection, self.folder / "update.safetensors"
        connection.wait(lambda: not self._sending)
        self._rebase()
        self.replica.send(path, Header(self._base, {task.id: tokens}))
        self._sending = task.id
        self._overflows = 0
        loss = min(1e4, max(0.0, sum(losses) / len(losses)))
        size_bytes = path.stat().st_size
        delivery = Delivery(task=task.id, steps=len(losses), version=self._version, loss=loss, size_bytes=size_bytes)
        connection.start(partial(self._deliver, delivery, path))
        if time.monotonic() > self._noted_at + _NOTE_EVERY_S:
            self._noted_at, news = time.monotonic(), connection.news
            self.note(
                f"Round {task.round + 1:,} of {max(news.rounds, task.round + 1):,}: {tokens:,} tokens, loss "
                f"{loss:.3f}. Tokens accepted so far: {news.tokens:,}."
            )

    def _deliver(self, delivery: Delivery, path: Path) -> None:
        def attempt() -> None:
            with self._connection.asking("deliver") as link:
                link.send(delivery)
                answer = link.inbox.get().message
                if not isinstance(answer, Refusal):
                    expect(answer, Done)
                    send_file(link, path)
                    if not isinstance(link.inbox.get().message, Done):
                        raise LinkError("it did not take the update")

        self._connection.persist(attempt)
        self._sending = None
        self._connection.wake()
