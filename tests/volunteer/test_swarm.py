"""Downloads in pieces from several seeders, over real sockets, and the tree that they form."""

import contextlib
import random
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Done, Refusal
from potluck.net.membership.shift import Resting
from potluck.net.transport.message import LinkError
from potluck.net.transport.stream import Pulse, Stream
from potluck.volunteer import store, swarm
from potluck.volunteer.messages import AskBlob, Part, Source
from potluck.volunteer.pacing import HOME_UP_RATE, Traffic
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import PART_BYTES, open_link, receive_parts
from potluck.volunteer.worker import download, seeder
from potluck.volunteer.worker.download import Download
from potluck.volunteer.worker.host_connection import HostConnection
from potluck.volunteer.worker.seeder import Seeder
from processes import until

CHUNKS = 24
DATA = random.Random(0).randbytes(CHUNKS * PART_BYTES - 5)


class Crowd:
    """Volunteers with real stores and seeders, joined by socket pairs. It counts the pieces that each is asked for."""

    def __init__(self, folder):
        self.folder, self.handlers, self.asked = folder, {}, Counter()
        self.host, self.host_may_send = Store(folder / "host"), threading.Semaphore(10**6)
        (folder / "data").write_bytes(DATA)
        self.blob = self.host.add(folder / "data")

    def volunteer(self, name, data=None, version=0):
        connection = HostConnection.__new__(HostConnection)  # with no daemon
        connection._changed, connection._failure, connection.leaving = threading.Condition(), [], False
        connection.news, connection.dialer = SimpleNamespace(ended=False), Dialer.__new__(Dialer)
        connection.dialer.node = SimpleNamespace(dial=self.dial, open=self.dial)
        connection.dialer.invite = SimpleNamespace(secret="ab", identity="host")
        fetcher = SimpleNamespace(connection=connection, store=Store(self.folder / name), version=version, shunned={})
        if data:
            fetcher.store.add(self.folder / "data")
            (fetcher.store.folder / self.blob.name).unlink()
            (fetcher.store.folder / self.blob.name).write_bytes(data)
        self.handlers[name] = Seeder(fetcher, len(DATA), HOME_UP_RATE).handle
        return fetcher

    def dial(self, peer, *_):
        self.asked[peer] += 1
        near, far = (Stream(end, peer, Pulse()) for end in socket.socketpair())

        def serve():
            with contextlib.closing(far), contextlib.suppress(LinkError):
                self.handlers.get(peer, self.serve_as_host)(far, far.receive_first(30))

        threading.Thread(target=serve, daemon=True).start()
        return near

    def serve_as_host(self, stream, _):
        stream.send(Done())
        link = open_link(stream)
        self.host.give(link, link.inbox.get(30).message, lambda _: self.host_may_send.acquire())
        link.end_with(Done())

    def fetch(self, fetcher, names, patient=False):
        sources = [Source(peer=name, addresses=("127.0.0.1:1",)) for name in names]
        Download(fetcher.connection, fetcher.store, self.blob, 1, sources, patient, fetcher.shunned).run(lambda _: None)
        assert (fetcher.store.folder / self.blob.name).read_bytes() == DATA
        assert len(list(fetcher.store.folder.iterdir())) == 2  # and its digests


@pytest.fixture
def crowd(tmp_path, monkeypatch):
    for module in (store, download):
        monkeypatch.setattr(module, "CHUNK_BYTES", PART_BYTES)
    monkeypatch.setattr(seeder, "_WAIT_S", 0.05)
    monkeypatch.setattr(swarm, "patience_s", lambda _: 600)
    return Crowd(tmp_path)


def test_a_newcomer_takes_pieces_from_all_who_have_the_file_and_none_from_the_host(crowd):
    for name, data in {"a": DATA, "b": DATA, "c": None, "d": bytes(len(DATA))}.items():
        crowd.volunteer(name, data)
    crowd.fetch(own := crowd.volunteer("e"), "abcd")
    assert crowd.asked["a"] + crowd.asked["b"] == CHUNKS
    assert (min(crowd.asked["a"], crowd.asked["b"]) > 0, crowd.asked["host"], [*own.shunned]) == (True, 0, ["d"])


def test_a_seeder_passes_on_what_it_has_before_it_has_all(crowd):
    first, second = crowd.volunteer("a"), crowd.volunteer("b")
    crowd.host_may_send = threading.Semaphore(9)
    with ThreadPoolExecutor() as pool:
        fetches = [pool.submit(crowd.fetch, first, ""), pool.submit(crowd.fetch, second, "a", True)]
        try:
            until(
                lambda: second.store.can_give(AskBlob(name=crowd.blob.name, offset=0, end=10 * PART_BYTES, version=1))
            )
            assert not first.store.has(crowd.blob)
        finally:
            crowd.host_may_send.release(CHUNKS)
    assert ([one.result() for one in fetches], crowd.asked["host"]) == ([None, None], 1)


@pytest.mark.sweep
def test_seeders_that_never_get_the_file_are_waited_for_only_a_few_times(crowd, monkeypatch):
    monkeypatch.setattr(swarm, "patience_s", lambda _: 0.5)
    crowd.volunteer("a")
    crowd.fetch(crowd.volunteer("b"), "a", patient=True)
    assert crowd.asked["host"] == CHUNKS


@pytest.mark.parametrize(
    ("answers", "shunned"),
    [
        ([Refusal(reason="it is busy")], False),
        ([Done(), Refusal(reason="it does not have that file")], False),
        ([Refusal(reason="it is busy", kind="failure")], True),
        ([Done(), Part()], True),
        ([], True),
    ],
)
def test_a_broken_seeder_is_shunned_and_a_busy_one_is_not(crowd, answers, shunned):
    def answer(stream, _):
        for one in answers:
            stream.send(one)
            stream.receive_first(30)

    crowd.handlers["a"] = answer
    crowd.fetch(own := crowd.volunteer("b"), "a")
    assert ("a" in own.shunned) == shunned


def test_a_seeder_that_is_leaving_still_answers(crowd):
    crowd.volunteer("a", DATA).connection._failure.append(Resting())
    crowd.fetch(own := crowd.volunteer("b"), "a")
    assert (own.shunned, crowd.asked["host"]) == ({}, 0)


def test_a_released_volunteer_gets_the_whole_file_or_the_words_that_it_knows(crowd):
    crowd.volunteer("a", DATA, version=1)
    dialer = crowd.volunteer("b").connection.dialer
    with contextlib.closing(open_link(dialer.open_at("a", [], "blob"))) as link:
        link.send(AskBlob(name=crowd.blob.name, offset=0, version=1))
        list(receive_parts(link, CHUNKS * store.DIGEST_BYTES))
        assert b"".join(data for data, _ in receive_parts(link, len(DATA))) == DATA
    with contextlib.closing(open_link(dialer.open_at("a", [], "blob"))) as link:
        link.send(AskBlob(name="ff", offset=0, version=1))
        assert link.inbox.get(30).message == Refusal(reason="it does not have that file")


@pytest.mark.parametrize(("seeders", "host_mbit"), [(40, 200), (40, 20), (200, 200), (3, 200), (0, 200)])
def test_the_tree_has_no_cycle_and_an_even_load(seeders, host_mbit):
    order = [str(number) for number in range(200)]
    direct = Traffic(2 * 10**9, 4 * 10**9, host_mbit * 1e6 / 8).exchange(200, seeders).direct
    load = Counter()
    for peer in order:
        parents = swarm.parents(order, seeders, direct, peer)
        assert bool(parents) == (int(peer) >= direct)
        assert all(int(parent) < min(seeders, int(peer)) for parent in parents)
        load.update({parent: 1 / len(parents) for parent in parents})
    assert max(load.values(), default=0) <= 1.5 * max(2, (200 - direct) / max(1, seeders))
