"""Training a member's layers, for one client. The member keeps their master weights, moments and gradients."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from potluck.backends.cpu.jit import sleeping_when_idle
from potluck.memory.disk import write_streaming
from potluck.net.membership.messages import Piece, expect
from potluck.net.transport.link import Envelope, Link, payload_of
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.releases import CURRENT
from potluck.planner.machine import Machine
from potluck.pool import messages
from potluck.pool.files import PoolFiles
from potluck.pool.member.held import HeldState
from potluck.pool.member.masters import exchange_masters
from potluck.pool.member.session import Session, check_step
from potluck.pool.messages import Back, Learn, Lesson, Prepared
from potluck.pool.pieces import PIECE_BYTES, cut_state, group_tokens, messages_bytes, read_state, state_of
from potluck.progress import silent
from potluck.training import start
from potluck.training.backprop.balancing import Tally
from potluck.training.backprop.stage import MicroBatch
from potluck.training.setup import open_shard, set_up_as_told
from potluck.training.staging import check_disk


class TrainingSession:
    def __init__(
        self, session: Session, open_files: Callable[[], PoolFiles], machine: Callable[[], Machine], folder: Path
    ) -> None:
        self._session, self._worker, self._open_files, self._new_machine = session, session.worker, open_files, machine
        self._held = HeldState(folder)
        self._resources, self._saving = contextlib.ExitStack(), contextlib.ExitStack()
        self._turn: int | None = None
        self._is_replica = False
        self._waiting: dict[int, MicroBatch] = {}  # for their gradients, by number
        self._copied: tuple[str, Path] | None = None  # the mark and file of a save that awaits Commit

    def serve(self) -> None:
        session, call = self._session, self._worker.call
        try:
            session.client.send(messages.Opened(token=session.token, tokens=1, release=CURRENT))
            lesson = expect(session.inbox.get().message, Lesson)
            prepared = call(partial(self._prepare, lesson))
            session.inbox.capacity_bytes = messages_bytes(prepared.sweep_tokens, self._width)
            session.inbox.payload_bytes = max(PIECE_BYTES, 4 * self._width * prepared.micro_tokens)
            session.client.send(prepared)
            if lesson.step:
                self._take_state(lesson, range(*prepared.held or (0,)))
            onward = expect(session.inbox.get().message, messages.Onward)
            direct = session.connect(onward)
            shard = open_shard(self._setup, silent, session.inbox.capacity_bytes, in_place=lesson.replica)
            self._shard = call(lambda: self._resources.enter_context(shard))
            session.residency = call(self._shard.residency)
            session.client.send(messages.Linked(direct=direct, needs_loss_scaling=self._shard.needs_loss_scaling))
            while self._take(session.receive(backward=(Back,))):
                pass
        finally:
            call(self._resources.close)
            if self._is_replica:  # whose next session starts from a base
                self._held.clear()
        self._held.clear()
        session.after.send(messages.Finish())
        session.client.wait_closed()

    def _prepare(self, lesson: Lesson) -> Prepared:
        self._lesson, options = lesson, lesson.options
        self._is_replica = lesson.replica
        machine = self._new_machine()
        self._files = files = self._open_files()
        self._width, self._context = files.meta.row_layout.width, files.meta.context
        path, held = self._held.find(lesson.mark, lesson.layout, files.layers)
        self._setup = set_up_as_told(machine, files, lesson, path)
        self._layout, whole = self._setup.own_layout, self._setup.layout
        self._plan = self._setup.plan
        copies = 1 if lesson.replica else 2
        needed_bytes = copies * self._plan.job.state_bytes - self._held.size_bytes()
        check_disk(path.parent, needed_bytes, self._plan.step.writes.spill_bytes, "its --dir")
        files.sources(options.quant)  # fetched and quantised before the client is answered
        if not lesson.step and not lesson.replica:
            values = start.first_values(options, lesson.tokens, whole, files.sources(None), files.new_meta_model)
            start.write_state(self._layout, values)
        elif not held:
            start.write_state(whole.only(range(0), False), start.copied({}))  # an empty sparse file
        self._group_tokens = group_tokens(self._plan, machine.room_bytes(), self._width)
        span = (held.start, held.stop) if held else None
        return Prepared(micro_tokens=self._plan.chunking.micro_tokens, sweep_tokens=self._group_tokens, held=span)

    def _take_state(self, lesson: Lesson, held: range) -> None:
        layout = self._layout
        with write_streaming(layout.path) as write:
            for piece in cut_state(layout.without(held).extents(lesson.options.muon)):
                write(piece.offset, state_of(self._session.inbox.get(), piece))
        if lesson.mark:
            self._held.record(lesson.mark, lesson.layout, self._files.layers, layout.path)

    def _take(self, envelope: Envelope) -> bool:
        """Handle one message. Return whether the run goes on."""
        session, call, shard = self._session, self._worker.call, self._shard
        match message := envelope.message:
            case Learn(turn=turn) | Back(turn=turn) if turn != self._turn:
                pass
            case Learn():
                self._forward(message, envelope)
            case Back():
                self._backward(message, envelope)
            case messages.Begin(turn=turn, tokens=tokens, batches=batches):
                session.pass_on(message)
                self._turn = turn
                call(partial(shard.persist, partial(shard.begin, tokens, batches), shard.discard))
            case messages.Norm(turn=turn, squared=squared, leaving=leaving):
                total = call(shard.squared_norm) + (math.inf if squared is None else squared)
                squared = total if math.isfinite(total) else None
                session.after.send(messages.Norm(turn=turn, squared=squared, leaving=leaving or session.shift.is_over))
            case messages.Routing():
                self._add_tally(message)
            case messages.Apply(update=update) if not self._copied:
                session.pass_on(message)
                call(partial(shard.update, update))
            case messages.Discard():
                session.pass_on(message)
                self._turn = None
                self._waiting.clear()
                call(shard.discard)
            case messages.AskMasters(layers=layers) if range(*layers) != self._files.layers:
                session.pass_on(message)
            case messages.AskMasters(changing=changing, numbers=numbers) if self._is_replica:
                only = None if numbers is None else self._setup.layout.names_at(numbers)
                call(partial(exchange_masters, session, shard, changing, only))
            case messages.Freeze(numbers=numbers):
                session.pass_on(message)
                call(partial(shard.freeze, self._setup.layout.names_at(numbers)))
            case messages.Commit() if self._is_replica:
                session.pass_on(message)
            case messages.Save(mark=mark) if not self._copied and not self._is_replica:
                session.pass_on(message)
                self._copied = mark, call(lambda: self._saving.enter_context(shard.parameters.state.saving()))
                for payload in read_state(self._copied[1], self._layout.extents(self._lesson.options.muon)):
                    session.client.send(Piece(), payload)
            case messages.Commit() if self._copied:
                session.pass_on(message)
                self._held.record(self._copied[0], self._lesson.layout, self._files.layers, self._copied[1])
                call(self._saving.close)
                self._copied = None
            case messages.Finish():
                return False
            case _:
                raise ProtocolError("it sent a message out of turn")
        return True

    def _forward(self, learn: Learn, envelope: Envelope) -> None:
        step = learn.step
        check_step(step, self._plan.chunking.micro_tokens, self._context)
        waiting = sum(len(batch.step) for batch in self._waiting.values())
        if learn.number in self._waiting or waiting + len(step) > self._group_tokens:
            raise ProtocolError("it sent more than was agreed")
        batch = MicroBatch(learn.number, step, learn.noise)
        tensors: Iterator[torch.Tensor] = iter([envelope.tensor(len(step), self._width, finite=learn.finite)])
        if learn.returns:
            self._waiting[learn.number] = batch
        for stage in self._shard.stages:
            tensors = stage.forward([batch], tensors, learn.returns)
        self._compute_and_send(batch, tensors, learn, self._session.after)

    def _add_tally(self, routing: messages.Routing) -> None:
        own, theirs = self._worker.call(self._shard.tally), Tally(routing.choices, routing.probabilities, routing.rows)
        if own.rows and theirs.rows and not len(own.choices) == len(theirs.choices) == len(theirs.probabilities):
            raise ProtocolError("it sent a tally of other experts")
        total = own + theirs
        # An overflow reaches the client with the activations, and it then drops the step.
        probabilities = tuple(one if math.isfinite(one) else 0.0 for one in total.probabilities)
        update = {"choices": total.choices, "probabilities": probabilities, "rows": total.rows}
        self._session.after.send(routing.model_copy(update=update))

    def _backward(self, back: Back, envelope: Envelope) -> None:
        if not (batch := self._waiting.pop(back.number, None)):
            raise ProtocolError("it sent a gradient that nothing waits for")
        tensors: Iterator[torch.Tensor] = iter(())
        if not self._shard.stages[-1].forward_only:  # below a slice, the message is only passed on
            tensors = iter([envelope.tensor(len(batch.step), self._width, finite=back.finite)])
        self._shard.set_slopes(back.slopes)
        for stage in reversed(self._shard.stages):
            tensors = stage.backward([batch], tensors)
        self._compute_and_send(batch, tensors, back, self._session.before)

    def _compute_and_send(self, batch: MicroBatch, tensors: Iterator[torch.Tensor], message: Message, to: Link) -> None:
        """The result is sent only if it is finite. It is empty if nothing before these layers is trained."""

        def compute() -> memoryview | None:  # the client may be at work on the same cores
            try:
                with sleeping_when_idle(), self._shard.working(batch.dropout_seed is not None):
                    results = [tensor.to("cpu", torch.float32, copy=True) for tensor in tensors]
            except RuntimeError as error:
                if self._shard.ran_out(error):
                    raise LinkError("its card ran out of memory. Lower its --vram") from error
                raise
            return payload_of(results[0]) if results else memoryview(b"")

        payload = self._worker.call(compute)
        to.send(message.model_copy(update={"finite": payload is not None}), payload or b"")
