"""A round through groups: the real host, members and mergers as threads, joined by socket pairs."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from bowls import SIZES, TOTAL, WHOLE, Bowl, places, read_base, write_base, write_slice
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Refusal
from potluck.net.transport.message import LinkError
from potluck.net.transport.stream import Pulse, Stream
from potluck.training.metrics import Metrics
from potluck.volunteer.groups import grouping
from potluck.volunteer.groups.grouping import Grouping
from potluck.volunteer.groups.messages import Duty, Listings, Uploaded
from potluck.volunteer.host.generations import Generations, generation_folder
from potluck.volunteer.host.groups import Groups
from potluck.volunteer.host.handlers import Handlers
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.host.incoming import Incoming
from potluck.volunteer.host.merger import Merger
from potluck.volunteer.host.supervisor import Tools
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.messages import Brief, Delivery, Generation, Source
from potluck.volunteer.outer_step import BASE, OuterStep
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.slices import Slice, Unit, Units, sizes_in
from potluck.volunteer.store import Store
from potluck.volunteer.tasks import Length
from potluck.volunteer.worker.group_merger import GroupMerger
from potluck.volunteer.worker.host_connection import HostConnection
from potluck.volunteer.worker.sender import Sender

NAMES = "abcdef"
UNITS = Units(
    SIZES,
    (
        Unit({"first": WHOLE["first"], "second": WHOLE["second"]}, range(0)),
        Unit({"experts": range(1000)}, range(1)),
        Unit({"experts": range(1000, 4000)}, range(1)),
    ),
)


def noise(seed):
    return torch.randn(TOTAL, generator=torch.Generator().manual_seed(seed))


class Run:
    """It is its own coordinator. Volunteers a and b are reachable, and a is the first to be asked to merge."""

    def __init__(self, folder, size=6, first_merger=GroupMerger):
        self.folder, self.lock, self.failures, self.notes = folder, threading.RLock(), [], []
        self.note, self.name_of, self.links = self.notes.append, str, dict.fromkeys(NAMES)
        self.traffic, self.skipped_s = Traffic(1000, 2000, group_size=size), 0.0
        state = folder / "state"
        self.terms = Terms(state, SIZES, 1, None, 1.0, Brief.model_construct(), UNITS)
        write_base(first := generation_folder(state, 0) / BASE, noise(0))
        store, self.rounds = Store(state / "store"), Rounds(Length(4, sync_every=1))
        self.state = HostState(self.rounds, [Generation(version=0, base=store.add(first), merged=None)])
        self.generations = Generations(state, store, self.state, False)
        outer_step, incoming = OuterStep(Bowl(), state, self.generations.present, 0), Incoming(self)
        self.merger = Merger(self, outer_step, self.generations, incoming, Metrics(folder / "metrics", 0), len)
        self.mergers = {
            name: kind(folder, SIZES, 16, print) for name, kind in [("a", first_merger), ("b", GroupMerger)]
        }
        self.seeders = {name: Source(peer=name, addresses=("127.0.0.1:1",)) for name in self.mergers}
        self.grouping = Grouping(self.rounds, dict.fromkeys(self.mergers, 16), set(NAMES))
        self.grouping._merged_at["b"] = 0.0
        self.handlers = Handlers(self, store, incoming, Groups(Tools(self, incoming, outer_step, len)), None).handlers
        for name in NAMES:
            self.rounds.arrive(name)
            self.rounds.ledger[name].proven = name != "b"
        self.tasks = {name: self.rounds.deal(name, name * 2, self.traffic, 2, self.now) for name in NAMES}
        self.sent = {}
        self.mergers["a"].run = self

    @property
    def now(self):
        return time.monotonic() + self.skipped_s

    def exchange(self):
        return self.traffic.exchange(6, 2)

    def save(self):
        self.state.write(self.terms.state)

    def open_to(self, peer, own="host"):
        ends = socket.socketpair()
        near, far = Stream(ends[0], peer, Pulse()), Stream(ends[1], own, Pulse())

        def serve():
            with contextlib.closing(far), contextlib.suppress(LinkError):
                first = far.receive_first(30)
                if peer == "host":
                    self.handlers[first.purpose](far, first)
                elif isinstance(first, Duty):
                    self.mergers[peer].serve_host(far)
                else:
                    self.mergers[peer].serve_member(far)

        threading.Thread(target=serve, daemon=True).start()
        return near

    def sender(self, name, kind=Sender, sign=1, like=None):
        def reach(peer, *_):
            return self.open_to(peer, name)

        connection = HostConnection.__new__(HostConnection)  # with no daemon
        connection.dialer = Dialer.__new__(Dialer)
        connection.dialer.node = SimpleNamespace(identity=name, dial=reach, open=reach)
        connection.dialer.invite = SimpleNamespace(secret="ab", identity="host")
        task, base, path = self.tasks[name], self.state.generations[0].base.name, self.folder / name
        ranges = UNITS.ranges(task.slice)
        self.sent[name] = write_slice(path, sign * 0.01 * (noise(ord(like or name)) - noise(0)), ranges, base)
        delivery = Delivery(task=task.id, steps=1, version=0, loss=1.0, size_bytes=path.stat().st_size, groups=True)
        return kind(connection, self.mergers.get(name), delivery, path, sizes_in(ranges or WHOLE), base, lambda _: None)

    def finish(self, **special):
        """Everyone delivers. Return the round's line of metrics, and how far the base moved."""

        def persist(sender):
            for _ in range(50):
                with contextlib.suppress(LinkError):
                    return sender.attempt()
                time.sleep(0.1)
            raise AssertionError("it was never delivered")

        senders = [special.get(name) or self.sender(name) for name in NAMES]
        with ThreadPoolExecutor(len(NAMES)) as pool:
            list(pool.map(persist, senders))
        assert (self.failures, [task.delivered is not None for task in self.tasks.values()]) == ([], [True] * 6)
        line = self.merger.next_round()
        return line, read_base(self.generations.present / BASE) - noise(0)

    def assert_mean_of(self, names, moved):
        """Of each value, over those that trained it. Sums and the merged update are both rounded to 4 bits."""
        total, weights, sizes = torch.zeros(3, TOTAL)
        for name in names:
            total += self.sent[name]
            own = places(UNITS.ranges(self.tasks[name].slice))
            weights[own] += 1
            sizes[own] = len(own)
        scale = (sizes / weights.count_nonzero()) ** (2 / 3)  # which is 1 for the whole model
        mean = scale * total / weights.clamp(min=1)
        assert (moved - mean).norm() < 0.17 * mean.norm()


@pytest.fixture(autouse=True)
def without_haste(monkeypatch):
    for name in ("_LEAST_GATHERING_S", "_LEAST_WAIT_S"):
        monkeypatch.setattr(grouping, name, 60.0)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_the_host_gets_one_sum_that_leaves_out_a_harmful_member(tmp_path):
    run = Run(tmp_path)
    line, moved = run.finish(f=run.sender("f", sign=-1))
    assert (line["updates"], line["groups"], line["refused"], run.notes) == (5, 1, {"harmful": 1}, [])
    assert [run.rounds.ledger[name].strikes for name in NAMES] == [0, 0, 0, 0, 0, 1]
    run.assert_mean_of("abcde", moved)


def test_a_member_that_copies_another_counts_once(tmp_path):
    run = Run(tmp_path)
    line, moved = run.finish(f=run.sender("f", like="e"))
    assert (line["updates"], line["refused"]) == (5, {"copied": 1})
    run.assert_mean_of("abcde", moved)


@pytest.mark.parametrize("size", [1, 6], ids=["alone", "in a group"])
def test_an_update_is_stored_before_its_sender_may_drop_it(tmp_path, size):
    run = Run(tmp_path, size)
    with ThreadPoolExecutor(len(NAMES)) as pool:
        list(pool.map(Sender.attempt, [run.sender(name) for name in NAMES[:size]]))
    assert len(HostState.read(run.terms.state).rounds.arrived()) == size


@pytest.mark.parametrize("claim", [{"steps": 2}, {"version": 1}])
def test_a_volunteer_cannot_gain_weight_by_claiming_more_steps_or_a_later_base(tmp_path, claim):
    run = Run(tmp_path, size=1)
    sender = run.sender("a")
    sender.delivery = sender.delivery.model_copy(update=claim)
    with pytest.raises(LinkError):
        sender.attempt()
    assert not run.rounds.arrived()


def test_each_slice_has_its_own_group(tmp_path):
    run = Run(tmp_path, size=3)
    for name, task in run.tasks.items():
        task.slice = Slice(0, 1) if name in "ace" else Slice(2, 3)
    line, moved = run.finish()
    assert (line["updates"], line["groups"], bool(moved[6000:7000].any())) == (6, 2, False)
    run.assert_mean_of(NAMES, moved)


class Selfish(GroupMerger):
    def _send_sum(self, link, group, ask):
        super()._send_sum(link, group, ask.model_copy(update={"shares": {"aa": 0.5}}))


class Vanishing(GroupMerger):
    def _send_sum(self, link, group, ask):
        link.close()


class Complaining(GroupMerger):
    def _send_sum(self, link, group, ask):
        link.send(Refusal(reason="an error that must not end the host", kind="failure"))


class Stalling(GroupMerger):
    def _send_sum(self, link, group, ask):
        self.run.skipped_s += 1000
        link.inbox.poll(60)  # while its heartbeats go on
        self.run.failures.append("it was never given up")
        link.close()


class Inventing(GroupMerger):
    def _obey(self, link, group):
        send = link.send
        link.send = lambda one, *rest: send(Listings(tasks=("abcd",)) if isinstance(one, Listings) else one, *rest)
        super()._obey(link, group)


RARER = pytest.param(Complaining, marks=pytest.mark.sweep)


@pytest.mark.parametrize("kind", [Selfish, Inventing, Vanishing, Stalling, RARER])
def test_a_merger_that_fails_is_noticed_and_its_members_lose_nothing(tmp_path, kind):
    run = Run(tmp_path, first_merger=kind)
    line, moved = run.finish()
    lies = kind in (Selfish, Inventing)
    assert (line["updates"], line["groups"], run.rounds.false_mergers) == (6, 1, ["a"] if lies else [])
    (note,) = run.notes
    assert note.startswith("a will merge for no more groups" if lies else "a did not merge for its group")
    assert HostState.read(run.terms.state).rounds.false_mergers == run.rounds.false_mergers
    run.assert_mean_of(NAMES, moved)


class TwoFaced(Sender):
    """It commits to another update than the one that it sends."""

    _root = "ab"


class Boasting(Sender):
    """It says that it has uploaded, and has not."""

    def _through(self, merger, host):
        host.send(Uploaded(taken=True))
        host.inbox.get()
        raise LinkError


@pytest.mark.parametrize("kind", [TwoFaced, Boasting])
def test_a_member_that_lies_only_takes_itself_out_of_the_group(tmp_path, kind):
    run = Run(tmp_path)
    del run.grouping.offers["b"]
    line, moved = run.finish(f=run.sender("f", kind))
    assert (line["updates"], line["groups"], run.rounds.false_mergers, run.notes) == (6, 1, [], [])
    assert not any(account.strikes for account in run.rounds.ledger.values())
    run.assert_mean_of(NAMES, moved)


def test_an_update_of_another_slice_gets_into_no_group_and_is_refused(tmp_path):
    run = Run(tmp_path)
    del run.grouping.offers["b"]
    for task in run.tasks.values():
        task.slice = Slice(2, 3)
    run.tasks["f"].slice = Slice(0, 1)
    stray = run.sender("f")
    run.tasks["f"].slice = Slice(2, 3)
    line, moved = run.finish(f=stray)
    assert (line["updates"], line["refused"], run.rounds.false_mergers) == (5, {"malformed": 1}, [])
    run.assert_mean_of("abcde", moved)
