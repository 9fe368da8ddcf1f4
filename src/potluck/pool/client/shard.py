"""All of a pool's layers in training. Micro-batches follow each other round the ring, so that all members work."""

import contextlib
import math
import secrets
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from potluck.errors import PotluckError
from potluck.memory.disk import write_streaming
from potluck.net.membership.compatibility import newer_option
from potluck.net.membership.messages import Done, Piece, expect
from potluck.net.transport.link import Envelope, Link, payload_of
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.releases import V0_2
from potluck.planner.train_memory import Chunking
from potluck.pool import messages
from potluck.pool.client.host_client import HostClient
from potluck.pool.client.masters import named_parts
from potluck.pool.client.ring import Ring
from potluck.pool.messages import Back, Learn, Lesson, Norm, Routing
from potluck.pool.pieces import (
    PIECE_BYTES,
    cut_state,
    group_tokens,
    master_pieces,
    messages_bytes,
    read_state,
    state_of,
    values_of,
)
from potluck.progress import Progress
from potluck.training.backprop.balancing import Tally
from potluck.training.backprop.layout import Layout
from potluck.training.backprop.parameters import Flat
from potluck.training.backprop.stage import MicroBatch
from potluck.training.optim.optimizers import Update
from potluck.training.setup import Setup

_LEAST_MICRO_TOKENS = 128  # smaller matmuls are slower
_BATCHES_A_MEMBER = 3  # in a step, so that little of it goes on the pipeline's bubble
_Kind = TypeVar("_Kind", Learn, Back, Norm, Routing)


class PoolShard:
    """The remote layers of a training pipeline. The setup's layout must point at the last saved state."""

    def __init__(self, host_client: HostClient, lesson: Lesson, setup: Setup, progress: Progress) -> None:
        self._host_client, self._lesson, self.layout, self._progress = host_client, lesson, setup.layout, progress
        self._muon, self._trains_embedding = setup.options.muon, setup.plan.job.trains(None)
        self._layers, self._width = len(setup.files.meta.layers), setup.plan.job.info.width
        self._group_tokens = group_tokens(setup.plan, setup.machine.room_bytes(), self._width)
        self.messages_bytes = messages_bytes(self._group_tokens, self._width)
        self.on_layer: Callable[[], None] = lambda: None
        self.is_member_leaving = False  # at the next commit
        self._moving = {one.names[0] for one in self.layout.trained}
        self._turn = 0
        self._slopes: tuple[float, ...] = ()
        self._early: deque[Envelope] = deque()  # gradients that came before they were awaited
        self._saved: object = lesson.step  # changes whenever work has been made safe
        self._sender = ThreadPoolExecutor(1)
        self._ring = host_client.connect(self._layers, self._prepare)
        self.state_bytes = sum(self._part(hop).state_bytes(self._muon) for hop in self._ring.hops)
        self.copy_s = self.state_bytes / min(hop.link_rate for hop in self._ring.hops)

    def fit(self, chunking: Chunking) -> Chunking:
        micro = min(chunking.micro_tokens, *(one.micro_tokens for one in self._prepared))
        if (members := len(self._prepared)) > 1:
            micro = min(micro, max(_LEAST_MICRO_TOKENS, self._lesson.step_tokens // (_BATCHES_A_MEMBER * members)))
        return replace(chunking, micro_tokens=micro, sweep_tokens=self._group_tokens)

    def begin(self, tokens: int, batches: int) -> None:
        self._turn += 1
        self._early.clear()
        self._send(messages.Begin(turn=self._turn, tokens=tokens, batches=batches))

    def forward(
        self, batches: Sequence[MicroBatch], inputs: Iterable[torch.Tensor], learn: bool
    ) -> Iterator[torch.Tensor]:
        for batch, hidden in zip(batches, inputs, strict=True):
            payload = payload_of(hidden)
            finite = payload is not None
            message = Learn(
                turn=self._turn,
                number=batch.number,
                step=batch.step,
                noise=batch.dropout_seed,
                returns=learn,
                finite=finite,
            )
            self._send(message, payload)
        for batch in batches:
            output = self._tensor(batch, *self._receive(Learn))
            self.on_layer()
            yield output

    def backward(self, batches: Sequence[MicroBatch], gradients: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        for batch, gradient in zip(batches, gradients, strict=True):
            payload = payload_of(gradient)
            message = Back(turn=self._turn, number=batch.number, finite=payload is not None, slopes=self._slopes)
            self._send(message, payload, self._ring.links[-1])
        for batch in batches:
            arrived = self._receive(Back)
            self.on_layer()
            if self._trains_embedding or self._lesson.tokens.ids:
                yield self._tensor(batch, *arrived)

    def tally(self) -> Tally:
        self._send(Routing(turn=self._turn))
        message, envelope = self._receive(Routing)
        with self._recovering(), self._ring.checking(envelope):
            if not message.rows or len(message.choices) != len(message.probabilities):
                raise ProtocolError("it sent no tally of the routers' choices")
        return Tally(message.choices, message.probabilities, message.rows)

    def set_slopes(self, slopes: Sequence[float]) -> None:
        self._slopes = tuple(slopes)

    def squared_norm(self) -> float:
        self._send(Norm(turn=self._turn, squared=0.0))
        norm = self._receive(Norm)[0]
        self.is_member_leaving = norm.leaving
        return math.inf if norm.squared is None else norm.squared

    def update(self, update: Update) -> None:
        self._send(messages.Apply(update=update))

    def discard(self) -> None:
        self._turn += 1
        self._send(messages.Discard())

    def masters(self, changing: bool, only: Collection[str] | None = None) -> Iterator[Flat]:
        """A replica's master weights, from one member after another."""
        numbers = None if only is None else self._numbers(only)
        for hop, link in zip(self._ring.hops, self._ring.links, strict=True):
            if (part := self._part(hop).named(only)).trained:
                self._send(messages.AskMasters(layers=hop.layers, changing=changing, numbers=numbers))
                yield from named_parts(part, self._pieces(link, master_pieces(part), changing))
        if not changing:
            self._saved = object()
            if only is None or self._moving.issubset(only):  # a fragment leaves the others' steps with the members
                self.commit()

    def freeze(self, names: Collection[str]) -> None:
        self._moving.difference_update(names)
        self._send(messages.Freeze(numbers=self._numbers(names)))

    def _numbers(self, names: Collection[str]) -> tuple[int, ...]:
        return tuple(number for number, one in enumerate(self.layout.trained) if one.names[0] in names)

    def copy_state(self, path: Path) -> str:
        ring, done = self._ring, 0
        mark = secrets.token_hex(16)
        self._send(messages.Save(mark=mark))
        pieces = [deque(cut_state(self._part(hop).extents(self._muon))) for hop in ring.hops]
        awaited = dict(zip(ring.links, pieces, strict=True))
        with self._recovering(), write_streaming(path) as write:
            while any(awaited.values()):
                envelope = ring.receive()
                if isinstance(envelope.message, Learn | Back | Norm | Routing):  # of a step that was cut short
                    continue
                with ring.checking(envelope):
                    if not awaited[envelope.link]:
                        raise ProtocolError("it sent more than its state")
                    piece = awaited[envelope.link].popleft()
                    write(piece.offset, state_of(envelope, piece))
                done += piece.size_bytes
                if self.copy_s > 2:
                    self._progress("Copying the members' state", done, self.state_bytes)
        return mark

    def commit(self) -> None:
        self._saved = object()
        with contextlib.suppress(LinkError):  # the next step will notice
            self._ring.links[0].send(messages.Commit())

    def finish(self) -> None:
        """Let the members remove their state."""
        with contextlib.suppress(LinkError):
            self._ring.send(messages.Finish())
            self._ring.receive_from_last(messages.Finish)

    def close(self) -> None:
        self._ring.close()
        self._sender.shutdown()

    def _part(self, hop: messages.Hop) -> Layout:
        return self.layout.only(range(*hop.layers), False)

    def _pieces(self, link: Link, sizes: Sequence[int], changing: bool) -> Iterator[torch.Tensor]:
        for size in sizes:
            envelope = self._receive_from(link)
            with self._recovering(), self._ring.checking(envelope):
                values = values_of(envelope, 4 * size)
            yield values
            if changing:
                self._send(Piece(), values.numpy().data, link)
        if changing:  # or the next message, which goes round the ring, could overtake the last piece
            envelope = self._receive_from(link)
            with self._recovering(), self._ring.checking(envelope):
                expect(envelope.message, Done)

    def _receive_from(self, link: Link) -> Envelope:
        with self._recovering():
            envelope = self._ring.receive()
            while isinstance(envelope.message, Learn | Back | Norm | Routing):  # of a step that was cut short
                envelope = self._ring.receive()
            if envelope.link is not link:
                raise self._ring.blame(envelope.link, ProtocolError("it sent a message out of turn"))
            return envelope

    def _prepare(self, ring: Ring) -> None:
        if self._lesson.replica:
            ring.require(V0_2, "join --pool")
        if option := newer_option(self._lesson.options, self.layout):
            ring.require(V0_2, option)
        self._progress("Preparing the pool's members", 0, 0)
        for link in ring.links:
            ring.send(self._lesson, to=link)
        self._prepared = ring.gather(messages.Prepared)
        self._group_tokens = min(self._group_tokens, *(one.sweep_tokens for one in self._prepared))
        if self._lesson.options.dpo and self._group_tokens < 2 * self._lesson.longest:
            ring.require(V0_2, "--objective dpo")
            raise PotluckError("a member would split a pair of examples, which --objective dpo cannot train on.")
        ring.inbox.payload_bytes = max(PIECE_BYTES, 4 * self._width * max(self._group_tokens, self._lesson.longest))
        ring.inbox.capacity_bytes = messages_bytes(self._group_tokens, self._width)
        if self._lesson.step:
            self._restore(ring)
        linked = ring.link_up()
        self.needs_loss_scaling = any(one.needs_loss_scaling for one in linked)
        self._host_client.note(f"Layers: {ring.describe(linked)}.")

    def _restore(self, ring: Ring) -> None:
        """Send each member the saved state of those layers that it does not have."""
        lacking = [
            self._part(hop).without(range(*one.held or (0,))).extents(self._muon)
            for hop, one in zip(ring.hops, self._prepared, strict=True)
        ]
        done, total = 0, sum(extent.size_bytes for extents in lacking for extent in extents)
        for link, extents in zip(ring.links, lacking, strict=True):
            for payload in read_state(self.layout.path, extents):
                ring.send(Piece(), payload, link)
                done += payload.nbytes
                self._progress("Sending the saved state", done, total)

    def _send(self, message: Message, payload: memoryview | None = None, to: Link | None = None) -> None:
        """Send on another thread, as Ctrl-C in half a frame would end the link that is needed for saving."""
        with self._recovering():
            self._sender.submit(self._ring.send, message, payload or b"", to).result()

    def _receive(self, kind: type[_Kind]) -> tuple[_Kind, Envelope]:
        """Gradients come from the first member, and may overtake outputs, which come from the last."""
        ring = self._ring
        with self._recovering():
            while True:
                envelope = self._early.popleft() if kind is Back and self._early else ring.receive()
                message = envelope.message
                if isinstance(message, Learn | Back | Norm | Routing) and message.turn < self._turn:
                    continue
                is_gradient = isinstance(message, Back)
                from_its_source = envelope.link is ring.links[0 if is_gradient else -1]
                if from_its_source and isinstance(message, kind):
                    return message, envelope
                if not (from_its_source and is_gradient) or len(self._early) > self._group_tokens:
                    raise ring.blame(envelope.link, ProtocolError("it sent a message out of turn"))
                self._early.append(envelope)

    def _tensor(self, batch: MicroBatch, message: Learn | Back, envelope: Envelope) -> torch.Tensor:
        with self._recovering(), self._ring.checking(envelope):
            if message.number != batch.number:
                raise ProtocolError("it sent a message out of turn")
            return envelope.tensor(len(batch.step), self._width, finite=message.finite)

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except LinkError as error:
            raise self._host_client.lost((self._ring.version, self._saved), error) from error
