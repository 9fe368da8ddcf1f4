"""The host's request handlers: a volunteer opens a stream to get a task, deliver an update, or download a file."""

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from potluck.data import tokenfile
from potluck.data.examples import Example
from potluck.net.membership.messages import Done, Hello, Refusal
from potluck.net.transport.link import Link
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.groups import Groups
from potluck.volunteer.host.incoming import Incoming
from potluck.volunteer.host.uplink import UploadQueue
from potluck.volunteer.messages import AskBlob, AskTask, Assignment, Delivery, Have
from potluck.volunteer.pacing import SEEDING, SENDING
from potluck.volunteer.store import Store
from potluck.volunteer.tasks import Round, Task
from potluck.volunteer.transfer import open_link, receive_file, send_file


class Handlers:
    """`batch` gives a batch's examples."""

    def __init__(
        self,
        coordinator: Coordinator,
        store: Store,
        incoming: Incoming,
        groups: Groups,
        batch: Callable[[int], Iterable[Example]],
    ) -> None:
        self._coordinator, self._store, self._batch = coordinator, store, batch
        self._state, self._terms, self._lock = coordinator.state, coordinator.terms, coordinator.lock
        self._busy: list[tuple[str, str]] = []
        self._incoming, self._groups = incoming, groups
        self._sending = UploadQueue(SENDING)
        self._seeding = UploadQueue(SEEDING)  # a seeder that waits its turn leaves its own uplink idle
        self.handlers = {"task": self._task, "deliver": self._deliver, "blob": self._blob}

    @contextlib.contextmanager
    def _request(self, stream: Stream, hello: Hello) -> Iterator[tuple[Link, Message]]:
        """Accept a request: only from a member, and two of a kind at a time, so that nobody takes all the slots."""
        key = stream.peer, hello.purpose
        with self._lock:
            if stream.peer not in self._coordinator.links or self._busy.count(key) > 1:
                raise LinkError("it has not joined")
            self._busy.append(key)
        try:
            stream.send(Done())
            link = open_link(stream)
            yield link, link.inbox.get(2 * OPEN_S).message
            link.end_with(Done())
        except OSError as error:
            self._coordinator.note(f"Cannot serve {self._coordinator.name_of(stream.peer)}: {error.strerror}.")
        finally:
            with self._lock:
                self._busy.remove(key)

    def _task(self, stream: Stream, hello: Hello) -> None:
        peer, coordinator = stream.peer, self._coordinator
        with self._request(stream, hello) as (link, ask):
            if not isinstance(ask, AskTask):
                return
            with self._lock:
                self._state.rounds.hold(peer, ask.holding, coordinator.now)
            asked_at = coordinator.now
            while not (dealt := self._deal(peer, ask)):
                backoff_s = min(1.0, 0.02 + (coordinator.now - asked_at) / 10)
                if link.inbox.poll(backoff_s) or peer not in coordinator.links:
                    return
            task, round = dealt
            coordinator.save()  # or after a kill the volunteer would work for nothing
            with tempfile.TemporaryDirectory(dir=self._terms.incoming) as name:
                folder = Path(name)
                tokenfile.write_examples(folder, (one for at in task.batches for one in self._batch(at)))
                ends, tokens = folder / tokenfile.ENDS, folder / tokenfile.TOKENS
                schedule = {"first": round.first, "steps": round.steps, "stride": round.stride, "ahead": round.ahead}
                counts = {"examples": ends.stat().st_size // 8, "tokens": tokens.stat().st_size // 4}
                counts["volunteers"] = 1 if self._state.is_released else max(1, len(self._state.rounds.present))
                numbers = {"round": task.round, **schedule, **counts}
                link.send(Assignment(id=task.id, slice=task.slice, fragment=task.fragment, **numbers))
                sent = sum(send_file(link, path, deflate_all=True) for path in (ends, tokens))
            with self._lock:
                self._state.totals.tasks += 1
                self._state.totals.data_bytes += sent

    def _deal(self, peer: str, ask: AskTask) -> tuple[Task, Round] | None:
        coordinator, rounds = self._coordinator, self._state.rounds
        with self._lock:
            if peer not in coordinator.links:
                return None
            rounds.arrive(peer, ask.step_s, ask.share)
            if self._state.began_s is None:
                if len(rounds.present) < self._terms.wait_for:
                    return None
                self._state.began_s = coordinator.now
            id = secrets.token_hex(8)
            task = rounds.deal(peer, id, coordinator.traffic(), len(coordinator.seeders), coordinator.now)
            return (task, rounds.round_of(task)) if task else None

    def _deliver(self, stream: Stream, hello: Hello) -> None:
        peer, rounds = stream.peer, self._state.rounds
        with self._request(stream, hello) as (link, delivery):
            if not isinstance(delivery, Delivery):
                return
            with self._lock:
                task = rounds.awaited(peer, delivery.task)
            if not task:
                link.end_with(Refusal(reason="it came too late", kind="failure"))
                return
            too_much = delivery.steps > len(task.batches) or delivery.size_bytes > self._terms.most_update_bytes
            if too_much or delivery.version > rounds.version:
                raise ProtocolError("it claims more than it was given")
            if not delivery.whole and self._groups.deliver(link, task, delivery):
                return
            with self._incoming.receiving(delivery.size_bytes, task.round, link) as path:
                link.send(Done())
                received = receive_file(link, path, delivery.size_bytes)
                with self._lock:
                    if rounds.awaited(peer, delivery.task):
                        self._incoming.keep(path, task)
                        if delivery.whole:
                            task.fragment = None
                        rounds.deliver(task, delivery.steps, delivery.version, delivery.loss, self._coordinator.now)
                        self._state.totals.deliveries += 1
                        self._state.totals.up_bytes += received
                    self._state.totals.received_bytes += received
                self._incoming.commit()

    def _blob(self, stream: Stream, hello: Hello) -> None:
        with self._request(stream, hello) as (link, ask):
            if isinstance(ask, Have):
                link.send(self._coordinator.way(stream.peer, ask.names))
            elif isinstance(ask, AskBlob):
                queue = self._seeding if stream.peer in self._coordinator.seeders else self._sending
                with queue.taking(ask.version):
                    sent = self._store.give(link, ask, self._coordinator.uplink.count)
                with self._lock:
                    self._state.totals.sent_bytes += sent
                    is_merged = any(one.merged and one.merged.name == ask.name for one in self._state.generations)
                    if is_merged:
                        self._state.totals.merged_bytes += sent
                    if is_merged and not ask.offset:
                        self._state.totals.merged_sends += 1
