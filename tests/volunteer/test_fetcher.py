"""A volunteer's base as it follows a host's, whole or lean, over real sockets."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from potluck.checkpoint.locate import Checkpoint
from potluck.errors import PotluckError
from potluck.model.files import ModelFiles
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Done
from potluck.net.transport.message import LinkError
from potluck.net.transport.stream import Pulse, Stream
from potluck.progress import silent
from potluck.training.backprop.layout import lay_out
from potluck.updates.flat_params import FlatParams, spans
from potluck.updates.update_file import Header, write_update
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.messages import Generation, Have, Way
from potluck.volunteer.replica import advance, shapes_of
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.store import Store
from potluck.volunteer.tasks import Length
from potluck.volunteer.transfer import open_link
from potluck.volunteer.weights import sizes_of, write_flat
from potluck.volunteer.worker import fetcher as fetching
from potluck.volunteer.worker import host_connection
from potluck.volunteer.worker.fetcher import Fetcher
from potluck.volunteer.worker.host_connection import HostConnection
from potluck.volunteer.worker.lean_base import LeanBase


class Run:
    """A host's generations, and one volunteer's folder. It counts the bases that the volunteer downloads."""

    def __init__(self, model, folder):
        self.folder, self.store, self.bases_sent = folder, Store(folder / "host"), 0
        self.layout = lay_out(ModelFiles(Checkpoint(str(model))).meta, bool, folder / "lean.bin", compact=True)
        self.sizes, self.random = sizes_of(self.layout)[0], torch.Generator().manual_seed(0)
        write_flat(folder / "0", self.layout, lambda name: iter([self._noise(self.sizes[name])]))
        first = Generation(version=0, base=self.store.add(folder / "0"), merged=None)
        self.state = HostState(Rounds(Length(9)), [first])

    def merge(self):
        version = len(self.state.generations)
        merged, base = self.folder / f"merged {version}", self.folder / str(version)
        write_update(merged, Header("", {"a": 1}), shapes_of(self.sizes), 4, lambda span: self._noise(span.size))
        advance(self.folder / str(version - 1), merged, base, self.sizes)
        self.state.add(Generation(version=version, base=self.store.add(base), merged=self.store.add(merged)))

    def join(self, is_lean):
        """As a new process does."""
        connection = HostConnection.__new__(HostConnection)  # with no daemon
        connection._changed, connection._failure, connection.leaving = threading.Condition(), [], False
        connection.news, connection.dialer = SimpleNamespace(ended=False), Dialer.__new__(Dialer)
        connection.dialer.node = SimpleNamespace(open=self._open)
        connection.dialer.invite = SimpleNamespace(secret="ab", identity="host")
        lean = LeanBase(self.layout) if is_lean else None
        fetcher = Fetcher(connection, Store(self.folder / "store"), self.sizes, None, False, silent, lean)
        fetcher.catch_up()
        return fetcher

    def assert_follows(self, fetcher):
        latest = self.state.generations[-1]
        base = self.store.folder / latest.base.name
        assert fetcher.version == latest.version
        if not fetcher.lean:
            assert (fetcher.store.folder / base.name).read_bytes() == base.read_bytes()
            return
        ranges = {name: range(size) for name, size in self.sizes.items()}
        with fetcher.lean.reading(ranges) as read, FlatParams(base, self.sizes) as flat:
            for span in spans(self.sizes):
                torch.testing.assert_close(read(span), flat.read(span), atol=1e-3, rtol=0)

    def _noise(self, size):
        return torch.randn(size, generator=self.random)

    def _open(self, peer):
        near, far = (Stream(end, peer, Pulse()) for end in socket.socketpair())
        threading.Thread(target=self._serve, args=[far], daemon=True).start()
        return near

    def _serve(self, stream):
        with contextlib.closing(stream), contextlib.suppress(LinkError):
            stream.receive_first(30)
            stream.send(Done())
            link = open_link(stream)
            ask = link.inbox.get(30).message
            if isinstance(ask, Have):
                link.send(Way(generations=self.state.way(ask.names)))
            else:
                if ask.name == self.state.generations[0].base.name:
                    self.bases_sent += 1
                self.store.give(link, ask)
            link.end_with(Done())


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(host_connection, "_RETRY_S", 0)
    run = Run(tiny("llama"), tmp_path)
    run.merge()
    return run


def spoil(path):
    with path.open("r+b") as file:
        file.write(bytes(64))


@pytest.mark.parametrize(("was_lean", "is_lean"), [(False, False), (True, True), (False, True)])
def test_one_that_comes_back_downloads_no_base_whatever_else_is_in_its_store(run, was_lean, is_lean):
    run.join(was_lean)
    (run.folder / "store" / ".DS_Store").touch()
    run.merge()
    run.assert_follows(run.join(is_lean))
    assert run.bases_sent == 1


@pytest.mark.parametrize(("was_lean", "is_lean"), [(False, False), (True, True), (False, True)])
def test_a_damaged_base_is_fetched_again(run, was_lean, is_lean):
    store = run.join(was_lean).store
    spoil(run.layout.path if was_lean else store.folder / run.state.generations[-1].base.name)
    run.merge()
    run.assert_follows(run.join(is_lean))
    assert run.bases_sent == 2


@pytest.mark.parametrize("is_lean", [False, True])
@pytest.mark.parametrize("place", [0, -64], ids=["header", "values"])
def test_a_merged_update_that_a_power_cut_damaged_is_fetched_again(run, is_lean, place):
    store = run.join(is_lean).store
    run.merge()
    data = bytearray((run.folder / "merged 2").read_bytes())
    data[place : place + 63] = bytes(63)
    (store.folder / run.state.generations[-1].merged.name).write_bytes(data)
    run.assert_follows(run.join(is_lean))


@pytest.mark.parametrize(
    "change", [{"base": "A b"}, {"base": None}, {"checksum": 1e999}, {"version": 2}, {"layout": "a"}]
)
def test_a_record_that_makes_no_sense_costs_only_a_download(run, change):
    run.join(is_lean=True)
    record = run.folder / "lean.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    run.merge()
    run.assert_follows(run.join(is_lean=True))
    assert run.bases_sent == 2


def test_a_lean_base_that_was_cut_short_is_fetched_again(run):
    run.join(is_lean=True)
    run.layout.path.write_bytes(b"")
    run.assert_follows(run.join(is_lean=True))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_whole_base_becomes_a_lean_one_in_mid_run(run, is_damaged):
    fetcher = run.join(is_lean=False)
    base = fetcher.store.folder / run.state.generations[-1].base.name
    if is_damaged:
        spoil(base)
    fetcher.go_lean(LeanBase(run.layout))
    run.assert_follows(fetcher)
    assert (base.exists(), run.bases_sent) == (False, 2 if is_damaged else 1)


def test_a_machine_that_keeps_computing_another_base_stops(run, monkeypatch):
    monkeypatch.setattr(fetching, "advance", lambda base, merged, result, sizes: result.write_bytes(b"wrong"))
    with pytest.raises(PotluckError, match="Check its disk and RAM"):
        run.join(is_lean=False)
    assert run.bases_sent == 3


def test_a_lean_base_does_not_change_while_it_is_read(run):
    fetcher = run.join(is_lean=True)
    name = fetcher.lean.name
    run.merge()
    with ThreadPoolExecutor() as threads, fetcher.latest():
        following = threads.submit(fetcher.catch_up)
        with pytest.raises(TimeoutError):
            following.result(0.3)
        assert fetcher.lean.name == name
    run.assert_follows(fetcher)
