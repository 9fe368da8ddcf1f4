"""A volunteer's main thread: take a task, train, hand the update to another thread, and go on."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from potluck.data import tokenfile
from potluck.data.examples import Example
from potluck.errors import PotluckError
from potluck.net.membership.messages import Done, Refusal, expect
from potluck.net.transport.message import LinkError, ProtocolError
from potluck.training.optim.schedule import rate_factor
from potluck.updates.update_file import Header
from potluck.volunteer.messages import AskTask, Assignment, Brief, Delivery
from potluck.volunteer.replica import Replica
from potluck.volunteer.rounds import may_step
from potluck.volunteer.transfer import receive_file, send_file
from potluck.volunteer.weights import LearnerWeights
from potluck.volunteer.worker.fetcher import Fetcher
from potluck.volunteer.worker.host_connection import HostConnection

_MOST_OVERFLOWS = 3  # in a row
_NOTE_EVERY_S = 30.0


class Work:
    def __init__(
        self,
        connection: HostConnection,
        fetcher: Fetcher,
        weights: LearnerWeights,
        replica: Replica,
        brief: Brief,
        vocabulary: int,
        folder: Path,
        note: Callable[[str], None],
    ) -> None:
        self._connection, self._fetcher, self._weights, self._replica, self._brief = (
            connection,
            fetcher,
            weights,
            replica,
            brief,
        )
        self._vocabulary, self._folder, self._note = vocabulary, folder, note
        self._version, self._base, self._steps, self._step_s, self._overflows = -1, "", 0, 0.0, 0
        self._sending: str | None = None
        self._noted_at = -math.inf

    def run(self) -> None:
        """Until the line raises."""
        while True:
            task = self._connection.persist(self._ask)
            losses, tokens = self._train(task)
            if losses:
                self._send(task, losses, tokens)

    def _ask(self) -> Assignment:
        with self._connection.asking("task") as link:
            link.send(AskTask(holding=tuple(filter(None, [self._sending])), step_s=self._step_s))
            while not (envelope := link.inbox.poll(0.2)):
                self._connection.check()
            task = expect(envelope.message, Assignment)
            if task.examples > task.steps * self._brief.batch_size or task.tokens > task.examples * self._brief.longest:
                raise ProtocolError("it sent too much data")
            receive_file(link, self._folder / tokenfile.ENDS, 8 * task.examples)
            receive_file(link, self._folder / tokenfile.TOKENS, 4 * task.tokens)
        return task

    def _train(self, task: Assignment) -> tuple[list[float], int]:
        brief, learner, losses, tokens = self._brief, self._weights.learner, list[float](), 0
        examples, size = tokenfile.TokenFile(self._folder, task.examples, task.tokens), brief.batch_size
        for done in range(task.examples // size):
            self._connection.wait(partial(self._may_go_on, task, done))
            if self._connection.news.called > task.round:
                break
            self._rebase()
            start, place = time.perf_counter(), min(brief.steps - 1, task.first + done * task.stride)
            batch = [self._checked(examples, index) for index in range(done * size, (done + 1) * size)]
            loss, norm = learner.learn(batch, int(task.id, 16) + done)
            if not math.isfinite(loss + norm):
                self._start_over()
                return [], 0
            self._steps += 1
            rate = brief.lr * rate_factor(brief.options.lr_scheduler, place, brief.warmup_steps, brief.steps)
            learner.apply(self._steps, rate, norm)
            self._replica.stepped()
            losses.append(loss)
            tokens += sum(map(len, batch))
            self._step_s += (time.perf_counter() - start - self._step_s) / min(self._steps, 8)
        return losses, tokens

    def _may_go_on(self, task: Assignment, done: int) -> bool:
        version = self._fetcher.version
        over = self._connection.news.called > task.round
        return over or (version >= 0 and may_step(task.round, task.steps, task.ahead, done, version))

    def _checked(self, examples: tokenfile.TokenFile, index: int) -> Example:
        if 1 < examples.length(index) <= self._brief.longest:
            one = examples[index]
            if one.tokens.max() < self._vocabulary and one.trained[1:].any():
                return one
        raise PotluckError("the host has sent data that does not fit the model.")

    def _rebase(self) -> None:
        if self._fetcher.version > self._version:
            with self._fetcher.latest() as found:
                if found:
                    self._replica.rebase(found[1])
                    self._version, self._base = found[0].version, found[0].base.name

    def _start_over(self) -> None:
        self._overflows, self._version = self._overflows + 1, -1
        if self._overflows >= _MOST_OVERFLOWS:
            raise PotluckError("the loss keeps coming out as not finite on this machine. Try --device cpu.")
        self._weights.pipeline.discard()
        self._replica.forget()

    def _send(self, task: Assignment, losses: list[float], tokens: int) -> None:
        connection, path = self._connection, self._folder / "update.safetensors"
        connection.wait(lambda: not self._sending)
        self._rebase()
        self._replica.send(path, Header(self._base, {task.id: tokens}))
        self._sending, self._overflows, loss = task.id, 0, min(1e4, max(0.0, sum(losses) / len(losses)))
        delivery = Delivery(
            task=task.id, steps=len(losses), version=self._version, loss=loss, size_bytes=path.stat().st_size
        )
        connection.start(partial(self._deliver, delivery, path))
        if time.monotonic() > self._noted_at + _NOTE_EVERY_S:
            self._noted_at, news = time.monotonic(), connection.news
            self._note(
                f"Round {task.round + 1:,} of {max(news.rounds, task.round + 1):,}: {tokens:,} tokens, loss "
                f"{loss:.3f}. Tokens accepted so far: {news.tokens:,}."
            )

    def _deliver(self, delivery: Delivery, path: Path) -> None:
        def attempt() -> None:
            with self._connection.asking("deliver") as link:
                link.send(delivery)
                if not isinstance(answer := link.inbox.get().message, Refusal):
                    expect(answer, Done)
                    send_file(link, path)
                    if not isinstance(link.inbox.get().message, Done):
                        raise LinkError("it did not take the update")

        self._connection.persist(attempt)
        self._sending = None
