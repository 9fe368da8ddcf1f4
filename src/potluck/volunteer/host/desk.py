"""The host as volunteers meet it: a thread for each stream, and one that keeps the time."""

import contextlib
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from potluck.cache import sync_folder
from potluck.data import tokenfile
from potluck.data.examples import Example
from potluck.errors import PotluckError
from potluck.net.link import Link
from potluck.net.message import LinkError, Message, ProtocolError
from potluck.net.node import OPEN_S, Node
from potluck.net.records import Records
from potluck.net.stream import Stream
from potluck.pool.host.catalogue import Catalogue
from potluck.pool.host.door import Door
from potluck.pool.host.folder import HostFolder
from potluck.pool.messages import Done, Hello, Leave, Refusal, expect
from potluck.volunteer.host.book import Book, write_book
from potluck.volunteer.host.gauge import Gauge
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.host.turns import Turns
from potluck.volunteer.judging import MOST_STRIKES
from potluck.volunteer.messages import (
    AskBlob,
    AskTask,
    Assignment,
    Contribution,
    Delivery,
    Have,
    Ledger,
    News,
    Seeding,
    Way,
)  # fmt: skip
from potluck.volunteer.pacing import MOST_VOLUNTEERS, RECEIVING, SENDING, Traffic
from potluck.volunteer.rounds import Round, Task
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import open_link, receive_file, send_file

_TICK_S = 0.02
_RETURN_S = 20.0  # that volunteers get to come back to a restarted host, before a round closes without them
_DROPPED = Refusal(reason="the host has dropped this volunteer, as its updates kept doing harm.", kind="failure")


class Desk:
    """`batch` gives a batch's examples. The book is changed only under `lock`."""

    def __init__(
        self, node: Node, folder: HostFolder, catalogue: Catalogue, book: Book, store: Store, terms: Terms,
        batch: Callable[[int], Iterable[Example]], note: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._node, self._book, self._store, self._terms, self._batch, self._note = (
            node,
            book,
            store,
            terms,
            batch,
            note,
        )
        handlers = {
            "brief": self._brief, "join": self._join, "status": self._status, "task": self._task,
            "deliver": self._deliver, "blob": self._blob,
        }  # fmt: skip
        self._door = Door(folder, catalogue, MOST_VOLUNTEERS, handlers, self._remove, note)
        self.lock, self._rounds, self._model = self._door.lock, book.rounds, catalogue.description.name
        self.held_out_loss: float | None = None
        self.failure: Exception | None = None
        self._links: dict[str, Link] = {}
        self._seeders: set[str] = set()
        self._direct: set[str] = set()
        self._busy: list[tuple[str, str]] = []
        self._uploads, self._downloads, self._gauge = threading.Semaphore(RECEIVING), Turns(SENDING), Gauge()
        self._opened_s, self._origin = book.clock_s, time.monotonic() - book.clock_s
        self._absent = {task.peer for task in book.rounds.tasks.values()}
        for peer in self._absent:
            book.rounds.arrive(peer)
        self._closed = threading.Event()
        self._record_keys: dict[str, str] = {}
        Records(node, self._record_keys.get).keep()
        self._ticker = threading.Thread(target=self._keep_time, daemon=True)
        self._ticker.start()
        node.serve(self._door.handle)

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin

    def name_of(self, peer: str) -> str:
        return self._door.roster.members.get(peer, "removed")

    def traffic(self) -> Traffic:
        return self._terms.traffic(self._gauge.rate, self._book.merge_s)

    def save(self) -> None:
        with self.lock:
            self._book.clock_s = self.now
            write_book(self._terms.state, self._book.text())

    def ledger(self) -> Ledger:
        rounds, members = self._rounds, []
        for peer, own in sorted(rounds.ledger.items(), key=lambda item: -item[1].tokens):
            here = "away" if peer not in self._links else "training" if peer in rounds.present else "starting"
            members.append(
                Contribution.model_validate({
                    "name": self.name_of(peer), "tokens": own.tokens, "updates": own.updates, "refused": own.refused,
                    "state": "dropped" if own.dropped else here,
                })
            )  # fmt: skip
        return Ledger(
            model=self._model, ready=self._book.began_s is not None, round=rounds.version, rounds=rounds.expected,
            held_out_loss=self.held_out_loss, members=tuple(members[: 2 * MOST_VOLUNTEERS]),
        )  # fmt: skip

    def see_off(self) -> None:
        """Wait until the volunteers have heard that the run has ended."""
        deadline = self.now + OPEN_S
        while self.now < deadline and (self._links or self._absent or self.now < self._opened_s + OPEN_S / 2):
            time.sleep(_TICK_S)

    def close(self) -> None:
        self._closed.set()
        self._ticker.join()

    def _keep_time(self) -> None:
        try:
            while not self._closed.wait(5 * _TICK_S):
                with self.lock:
                    self._door.reread()
                    if self.now > self._opened_s + _RETURN_S:
                        while self._absent:
                            self._rounds.lose(self._absent.pop())
                    self._rounds.due(self.now)
                    self._share_out()
                self._node.check()
        except Exception as error:
            self.failure = error

    def _share_out(self) -> None:
        """Choose whom the host serves itself."""
        order = sorted(self._links, key=lambda peer: peer not in self._seeders)
        self._direct = set(order[: self.traffic().direct(len(order), len(self._seeders))])

    def _remove(self, peer: str) -> None:
        if peer in self._rounds.ledger:
            self._rounds.ledger[peer].strikes = MOST_STRIKES

    def _brief(self, stream: Stream, _: Hello) -> None:
        stream.send(self._door.welcome())
        stream.end_with(self._terms.brief(self.traffic(), self._rounds))

    def _status(self, stream: Stream, _: Hello) -> None:
        stream.send(self._door.welcome())
        with self.lock:
            ledger = self.ledger()
        stream.end_with(ledger)

    def _join(self, stream: Stream, hello: Hello) -> None:
        peer, rounds, name = stream.peer, self._rounds, self._door.enrol(stream.peer, hello)
        self._record_keys[peer] = key = secrets.token_hex(16)
        stream.send(self._door.welcome(name, key))
        link = Link(stream)
        with self.lock:
            if older := self._links.get(peer):
                older.close()
            self._links[peer] = link
            self._absent.discard(peer)
            if any(task.peer == peer for task in rounds.tasks.values()):
                rounds.arrive(peer)  # it may be in the middle of one
            rounds.enrol(peer)
            self._share_out()
        self._note(f"{name} has joined.")

        def take(message: Message) -> None:
            if isinstance(message, Leave):
                rounds.hold(peer, (), self.now)
                raise LinkError("it has left")
            expect(message, Seeding)
            self._seeders.add(peer)

        def view() -> Message:
            if (own := rounds.ledger[peer]).dropped:
                return _DROPPED
            return News(
                version=rounds.version, called=rounds.called, rounds=rounds.expected, direct=peer in self._direct,
                ended=rounds.ended, tokens=own.tokens,
            )  # fmt: skip

        try:
            with contextlib.suppress(PotluckError):
                self._door.attend(link, hello, view, take)
        finally:
            with self.lock:
                if self._links.get(peer) is link:
                    del self._links[peer], self._record_keys[peer]
                    self._seeders.discard(peer)
                    rounds.lose(peer)
                    if not rounds.ended:
                        self._note(f"{name} has {'been dropped' if rounds.ledger[peer].dropped else 'gone'}.")

    @contextlib.contextmanager
    def _asked(self, stream: Stream, hello: Hello) -> Iterator[tuple[Link, Message]]:
        """Only from one that has joined, and two of a kind at a time, so that nobody can take all the slots."""
        key = stream.peer, hello.purpose
        with self.lock:
            if stream.peer not in self._links or self._busy.count(key) > 1:
                raise LinkError("it has not joined")
            self._busy.append(key)
        try:
            stream.send(Done())
            link = open_link(stream)
            yield link, link.inbox.get(2 * OPEN_S).message
            link.end_with(Done())
        except OSError as error:
            self._note(f"Cannot serve {self.name_of(stream.peer)}: {error.strerror}.")
        finally:
            with self.lock:
                self._busy.remove(key)

    def _task(self, stream: Stream, hello: Hello) -> None:
        peer, rounds = stream.peer, self._rounds
        with self._asked(stream, hello) as (link, message):
            if not isinstance(ask := message, AskTask):
                return
            with self.lock:
                rounds.hold(peer, ask.holding, self.now)
            while not (dealt := self._deal(peer, ask.step_s)):
                if link.inbox.poll(_TICK_S) or peer not in self._links:
                    return
            task, round = dealt
            self.save()  # or after a kill the volunteer would work for nothing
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
            with self.lock:
                self._book.totals.tasks += 1
                self._book.totals.data_bytes += sent

    def _deal(self, peer: str, step_s: float) -> tuple[Task, Round] | None:
        with self.lock:
            book, rounds = self._book, self._rounds
            if peer not in self._links:
                return None
            rounds.arrive(peer, step_s)
            if book.began_s is None and len(rounds.present) < self._terms.wait_for:
                return None
            book.began_s = self.now if book.began_s is None else book.began_s
            task = rounds.deal(peer, secrets.token_hex(8), self.traffic(), len(self._seeders), self.now)
            return (task, rounds.planned[task.round]) if task else None

    def _deliver(self, stream: Stream, hello: Hello) -> None:
        peer, rounds = stream.peer, self._rounds
        with self._asked(stream, hello) as (link, message):
            if not isinstance(delivery := message, Delivery):
                return
            with self.lock:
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
                with self.lock:
                    if rounds.awaited(peer, delivery.task):
                        path.rename(self._terms.incoming / task.id)
                        rounds.deliver(task, delivery.steps, delivery.version, delivery.loss, self.now)
                        self._book.totals.deliveries += 1
                        self._book.totals.up_bytes += received
                sync_folder(self._terms.incoming)
                self.save()  # before the volunteer hears that it need not send this again

    def _blob(self, stream: Stream, hello: Hello) -> None:
        with self._asked(stream, hello) as (link, ask):
            if isinstance(ask, Have):
                with self.lock:  # a generation is saved by the time that the lock is free
                    way = Way(generations=self._book.way(ask.names))
                link.send(way)
            elif isinstance(ask, AskBlob):
                with self._downloads.taking(ask.version):
                    sent = self._store.give(link, ask, self._gauge.count)
                with self.lock:
                    totals = self._book.totals
                    totals.sent_bytes += sent
                    if not ask.offset and any(
                        one.merged and one.merged.name == ask.name for one in self._book.generations
                    ):
                        totals.merged_sends, totals.merged_bytes = totals.merged_sends + 1, totals.merged_bytes + sent
