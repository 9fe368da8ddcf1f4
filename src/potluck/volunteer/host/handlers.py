"""What a volunteer opens a stream for: a task, the delivery of an update, or a file."""

import contextlib
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from potluck.cache import sync_folder
from potluck.data import tokenfile
from potluck.data.examples import Example
from potluck.net.membership.messages import Done, Hello, Refusal
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.host.upload_queue import UploadQueue
from potluck.volunteer.messages import (
    AskBlob,
    AskTask,
    Assignment,
    Delivery,
    Have,
    Way,
)  # fmt: skip
from potluck.volunteer.pacing import RECEIVING, SENDING
from potluck.volunteer.rounds import Round, Task
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import open_link, receive_file, send_file


class Handlers:
    """`batch` gives a batch's examples."""

    def __init__(
        self,
        coordinator: Coordinator,
        host_state: HostState,
        store: Store,
        terms: Terms,
        batch: Callable[[int], Iterable[Example]],
        note: Callable[[str], None],
    ) -> None:
        self._coordinator, self._host_state, self._rounds, self._store = (
            coordinator,
            host_state,
            host_state.rounds,
            store,
        )
        self._terms, self._batch, self._note = terms, batch, note
        self._busy: list[tuple[str, str]] = []
        self._uploads, self._downloads = threading.Semaphore(RECEIVING), UploadQueue(SENDING)
        self.handlers = {"task": self._task, "deliver": self._deliver, "blob": self._blob}

    @contextlib.contextmanager
    def _asked(self, stream: Stream, hello: Hello) -> Iterator[tuple[Link, Message]]:
        """Only from one that has joined, and two of a kind at a time, so that nobody can take all the slots."""
        key = stream.peer, hello.purpose
        with self._coordinator.lock:
            if stream.peer not in self._coordinator.links or self._busy.count(key) > 1:
                raise LinkError("it has not joined")
            self._busy.append(key)
        try:
            stream.send(Done())
            link = open_link(stream)
            yield link, link.inbox.get(2 * OPEN_S).message
            link.end_with(Done())
        except OSError as error:
            self._note(f"Cannot serve {self._coordinator.name_of(stream.peer)}: {error.strerror}.")
        finally:
            with self._coordinator.lock:
                self._busy.remove(key)

    def _task(self, stream: Stream, hello: Hello) -> None:
        peer, rounds = stream.peer, self._rounds
        with self._asked(stream, hello) as (link, message):
            if not isinstance(ask := message, AskTask):
                return
            with self._coordinator.lock:
                rounds.hold(peer, ask.holding, self._coordinator.now)
            asked_at = self._coordinator.now
            while not (dealt := self._deal(peer, ask.step_s)):
                if (
                    link.inbox.poll(min(1.0, 0.02 + (self._coordinator.now - asked_at) / 10))
                    or peer not in self._coordinator.links
                ):
                    return
            task, round = dealt
            self._coordinator.save()  # or after a kill the volunteer would work for nothing
            with tempfile.TemporaryDirectory(dir=self._terms.incoming) as name:
                tokenfile.write_examples(folder := Path(name), (e for at in task.batches for e in self._batch(at)))
                paths = folder / tokenfile.ENDS, folder / tokenfile.TOKENS
                examples, tokens = paths[0].stat().st_size // 8, paths[1].stat().st_size // 4
                link.send(
                    Assignment(
                        id=task.id, round=task.round, first=round.first, steps=round.steps, stride=round.stride,
                        ahead=round.ahead, examples=examples, tokens=tokens,
                    )
                )  # fmt: skip
                sent = sum(send_file(link, path, deflate_all=True) for path in paths)
            with self._coordinator.lock:
                self._host_state.totals.tasks += 1
                self._host_state.totals.data_bytes += sent

    def _deal(self, peer: str, step_s: float) -> tuple[Task, Round] | None:
        with self._coordinator.lock:
            host_state, rounds = self._host_state, self._rounds
            if peer not in self._coordinator.links:
                return None
            rounds.arrive(peer, step_s)
            if host_state.began_s is None and len(rounds.present) < self._terms.wait_for:
                return None
            host_state.began_s = self._coordinator.now if host_state.began_s is None else host_state.began_s
            task = rounds.deal(
                peer,
                secrets.token_hex(8),
                self._coordinator.traffic(),
                len(self._coordinator.seeders),
                self._coordinator.now,
            )
            return (task, rounds.planned[task.round]) if task else None

    def _deliver(self, stream: Stream, hello: Hello) -> None:
        peer, rounds = stream.peer, self._rounds
        with self._asked(stream, hello) as (link, message):
            if not isinstance(delivery := message, Delivery):
                return
            with self._coordinator.lock:
                task = rounds.awaited(peer, delivery.task)
            if not task:
                link.end_with(Refusal(reason="it came too late", kind="failure"))
                return
            too_much = delivery.steps > len(task.batches) or delivery.size_bytes > self._terms.most_update_bytes
            if too_much or delivery.version > rounds.version:
                raise ProtocolError("it claims more than it was given")
            with self._uploads, tempfile.TemporaryDirectory(dir=self._terms.incoming) as name:
                link.send(Done())
                received = receive_file(link, path := Path(name, "update"), delivery.size_bytes)
                with self._coordinator.lock:
                    if rounds.awaited(peer, delivery.task):
                        path.rename(self._terms.incoming / task.id)
                        rounds.deliver(task, delivery.steps, delivery.version, delivery.loss, self._coordinator.now)
                        self._host_state.totals.deliveries += 1
                        self._host_state.totals.up_bytes += received
                sync_folder(self._terms.incoming)
                self._coordinator.save()  # before the volunteer hears that it need not send this again

    def _blob(self, stream: Stream, hello: Hello) -> None:
        with self._asked(stream, hello) as (link, ask):
            if isinstance(ask, Have):
                with self._coordinator.lock:  # a generation is saved by the time that the lock is free
                    way = Way(generations=self._host_state.way(ask.names))
                link.send(way)
            elif isinstance(ask, AskBlob):
                with self._downloads.taking(ask.version):
                    sent = self._store.give(link, ask, self._coordinator.uplink.count)
                with self._coordinator.lock:
                    totals = self._host_state.totals
                    totals.sent_bytes += sent
                    if not ask.offset and any(
                        one.merged and one.merged.name == ask.name for one in self._host_state.generations
                    ):
                        totals.merged_sends, totals.merged_bytes = totals.merged_sends + 1, totals.merged_bytes + sent
