"""The host's main thread on its real files, with a stand-in for the model and for the network."""

import contextlib
import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bowls import SIZES, TOTAL, Bowl, places, read_base, write_base, write_slice
from potluck.errors import PotluckError
from potluck.net.membership.roster import HostFolder
from potluck.net.transport.link import Inbox
from potluck.net.transport.message import LinkError
from potluck.progress import Reporter
from potluck.training.metrics import Metrics
from potluck.updates.flat_params import Pieces
from potluck.volunteer.host import disk
from potluck.volunteer.host.coordinator import Coordinator
from potluck.volunteer.host.generations import Generations, generation_folder
from potluck.volunteer.host.host_state import HostState
from potluck.volunteer.host.incoming import Incoming
from potluck.volunteer.host.merger import Merger
from potluck.volunteer.host.terms import Terms
from potluck.volunteer.messages import Brief, Generation
from potluck.volunteer.outer_step import BASE, OuterStep
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.replica import advance
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.slices import Units
from potluck.volunteer.store import Store
from potluck.volunteer.tasks import Length
from potluck.volunteer.update_filter import MOST_STRIKES, Verdict
from processes import until

UPDATE_BYTES = disk.update_bytes(SIZES)


class Killed(BaseException):
    pass


class Link:
    def __init__(self):
        self.inbox = Inbox()

    def close(self):
        self.inbox.end(LinkError("closed"))


class Host:
    """It is its own coordinator. Making one starts it, from whatever its folder holds."""

    def __init__(self, out, is_large=True, steps=1, fragments=1):
        self.lock, self.failures, self.skipped_s = threading.RLock(), [], 0.0
        folder = out / "state"
        self.terms = Terms(folder, SIZES, 1, None, 1.0, Brief.model_construct(fragments=fragments), Units(SIZES))
        self.store = Store(folder / "store")
        self.state = HostState.read(folder) or self._begin(Length(99 * steps, False, steps, fragments))
        self.rounds = self.state.rounds
        self.generations = Generations(folder, self.store, self.state, is_large)
        self.generations.open()
        outer_step = OuterStep(Bowl(), folder, self.generations.present, 0, self.state.outer)
        self.incoming = Incoming(self)
        metrics = Metrics(out / "metrics.jsonl", self.state.metrics_bytes)
        self.merger = Merger(self, outer_step, self.generations, self.incoming, metrics, lambda own: 100 * len(own))

    def _begin(self, length):
        write_base(first := generation_folder(self.terms.state, 0) / BASE, noise(0))
        generation = Generation(version=0, base=self.store.add(first), merged=None)
        (state := HostState(Rounds(length), [generation])).write(self.terms.state)
        return state

    @property
    def now(self):
        return time.monotonic() + self.skipped_s

    def traffic(self):
        return Traffic(1, 1)

    def exchange(self):
        return self.traffic().exchange(1, 0)

    def save(self):
        with self.lock:
            self.state.write(self.terms.state)

    def base(self):
        return read_base(self.generations.present / BASE)

    def deal(self, count):
        """The round's tasks, as they were if it has begun."""
        peers = [f"v{number}" for number in range(count)]
        for peer in peers:
            self.rounds.arrive(peer)
        ids = [f"{peer}-{self.rounds.version}" for peer in peers]
        for peer, id in zip(peers, ids, strict=True):
            if id not in self.rounds.tasks:
                self.rounds.deal(peer, id, self.traffic(), 0, self.now)
        self.save()
        return [self.rounds.tasks[id] for id in ids]

    def deliver(self, tasks, values, steps=1):
        """Several tasks are a group."""
        with self.incoming.receiving(UPDATE_BYTES, tasks[0].round, Link()) as path:
            base = self.state.generations[-1].base.name
            write_slice(path, values, self.terms.sent_by(tasks[0]), base, bits=4 if tasks[1:] else 2)
            with self.lock:
                if tasks[1:]:
                    verdicts = {task.id: Verdict(100, mark=1) for task in tasks}
                    self.incoming.keep_sum(path, verdicts, 1.0, tasks[0].round)
                else:
                    self.incoming.keep(path, tasks[0])
                for task in tasks:
                    self.rounds.deliver(task, steps, self.rounds.version, 1.0, self.now)
            self.incoming.commit()


def noise(seed):
    return torch.randn(TOTAL, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(autouse=True)
def small_room(monkeypatch):
    monkeypatch.setattr(disk, "_LEAST_ROOM_BYTES", 0)
    monkeypatch.setattr(disk, "_LEAST_ROOM_UPDATES", 4)
    monkeypatch.setattr(os, "fsync", lambda _: None)


@contextlib.contextmanager
def killed_at(change):
    """From this change of a file on, none takes place."""
    changes = itertools.count()

    def mortal(function):
        def call(*args, **kwargs):
            if next(changes) >= change:
                raise Killed
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "link", "truncate", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        patch.setattr(Pieces, "write_bytes", mortal(Pieces.write_bytes))
        yield


def play_second_round(host, updates):
    """Six tasks, of which the first two are a group, with a fold after every second file. It goes on where it was."""
    if host.rounds.version > 1:
        return
    tasks = host.deal(6)
    for number, own in enumerate([tasks[:2], *([task] for task in tasks[2:])]):
        if own[0].delivered is None:
            host.deliver(own, updates[number])
            if number % 2:
                host.merger._fold()
    host.merger.next_round()


@pytest.mark.parametrize(
    ("every", "is_large", "size"),
    [
        (9, True, 0.01),
        *(pytest.param(1, *case, marks=pytest.mark.sweep) for case in [(True, 0.01), (False, 0.01), (True, 3.0)]),
    ],
)
def test_a_kill_at_any_moment_loses_no_update_and_counts_none_twice(tmp_path, monkeypatch, every, is_large, size):
    """The largest updates overshoot, so that their round is undone."""
    monkeypatch.setattr(disk, "_LEAST_ROOM_UPDATES", 8)
    host = Host(tmp_path / "start", is_large)
    host.deliver(host.deal(1), -0.001 * host.base())
    host.merger.next_round()
    start, is_undone = host.base(), size > 1
    updates = [size * (noise(seed) - start) for seed in range(1, 6)]
    columns = torch.stack([write_slice(tmp_path / "decoded", one, bits=2) for one in updates] + [noise(0)], dim=1)
    columns[:, 0] = updates[0]
    for change in itertools.count(0, every):
        out = shutil.copytree(tmp_path / "start", tmp_path / str(change))
        host, was_killed = Host(out, is_large), True
        with contextlib.suppress(Killed), killed_at(change):
            play_second_round(host, updates)
            was_killed = False
        play_second_round(host := Host(out, is_large), updates)
        shares = torch.linalg.lstsq(columns, (host.base() - start)[:, None]).solution[:5, 0]
        expected = [0] * 5 if is_undone else [2, 1, 1, 1, 1]
        assert (shares / shares.sum().clamp(min=0.1) * 6).tolist() == pytest.approx(expected, abs=0.06), change
        counts = [own.updates for own in host.rounds.ledger.values()]
        assert counts == ([1, 0, 0, 0, 0, 0] if is_undone else [2, 1, 1, 1, 1, 1]), change
        assert (len((out / "metrics.jsonl").read_text().splitlines()), os.listdir(host.terms.incoming)) == (2, [])
        if not was_killed:
            break
    assert change > 60


def test_a_groups_sum_that_misses_its_round_counts_half_in_the_next(tmp_path):
    host = Host(tmp_path)
    start, (first, *late) = host.base(), host.deal(3)
    host.deliver([first], -1e-5 * start)
    for task in late:
        host.rounds.lose(task.peer)
    host.rounds.hold(first.peer, (), host.now)
    host.merger.next_round()
    host.deliver(late, values := 0.01 * (noise(1) - start))
    host.deliver(host.deal(1), own := 0.01 * (noise(2) - start))
    host.merger.next_round()
    shares = torch.linalg.lstsq(torch.stack([values, own], 1), (host.base() - start)[:, None]).solution
    assert float(shares[0] / shares[1]) == pytest.approx(1, abs=0.3)  # two halves against one whole


@pytest.mark.parametrize(("is_leaving", "share"), [(False, 2 / 3), (True, 1 / 3)])
def test_an_update_counts_for_all_steps_since_its_fragment_was_last_sent(tmp_path, monkeypatch, is_leaving, share):
    """In the last round, one volunteer takes a single step. A leaver's fragments have two, one and no rounds more."""
    monkeypatch.setattr(disk, "_LEAST_ROOM_UPDATES", 8)
    host = Host(tmp_path, steps=400, fragments=3)
    for number in range(3):
        before, tasks = host.base(), host.deal(4)
        updates = [0.01 * (noise(4 * number + seed) - before) for seed in range(1, 5)]
        if number == 2:
            updates[3] *= share**0.5
            tasks[3].fragment = None if is_leaving else 2
        for task, update in zip(tasks, updates, strict=True):
            host.deliver([task], update, 1 if (number, task.peer) == (2, "v3") else 400)
        assert host.merger.next_round()["refused"] == {}
    own = places(host.terms.sent_by(tasks[0]))
    shares = torch.linalg.lstsq(torch.stack(updates, 1)[own], (host.base() - before)[own, None]).solution
    assert float(shares[3] / shares[:3].mean()) == pytest.approx(share, abs=0.1)


def test_a_volunteer_that_is_removed_during_a_merge_stays_out(tmp_path):
    host = Host(tmp_path)
    host.deliver(host.deal(1), -0.01 * host.base())
    add = host.generations.add_following

    def remove_and_add(has_changed):
        host.rounds.ledger["v0"].strikes = MOST_STRIKES
        return add(has_changed)

    host.generations.add_following = remove_and_add
    host.merger.next_round()
    assert host.rounds.ledger["v0"].dropped


def test_a_volunteer_that_was_removed_while_the_host_was_stopped_is_dropped(tmp_path):
    host, keys = Host(tmp_path), HostFolder(tmp_path)
    host.deal(2)
    with keys.claimed(), keys.changing() as roster:
        roster.removed.append("v0")
    Coordinator(keys, None, host.state, host.terms, Reporter())
    assert [account.dropped for account in host.rounds.ledger.values()] == [True, False]


def test_a_crowd_goes_through_a_small_room(tmp_path):
    host, most = Host(tmp_path), 0
    start, tasks, keep = host.base(), host.deal(12), host.incoming.keep

    def keep_and_count(*arguments):
        nonlocal most
        keep(*arguments)
        most = max(most, sum(path.is_file() for path in host.terms.incoming.iterdir()))

    host.incoming.keep = keep_and_count
    for task in tasks:
        host.rounds.hold(task.peer, [task.id], host.now)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(12) as senders:
        patch.setattr("potluck.volunteer.rounds._LEAST_DEADLINE_S", 600.0)
        for seed, task in enumerate(tasks, 1):
            senders.submit(host.deliver, [task], 0.01 * (noise(seed) - start))
        assert host.merger.next_round()["updates"] == 12
    assert 2 <= most <= 4


def enter(host, stack, round, link=None):
    """Ask for room in another thread. The result says whether it was given."""
    has_entered = threading.Event()

    def send():
        with contextlib.suppress(LinkError), host.incoming.receiving(UPDATE_BYTES, round, own):
            has_entered.set()
            own.inbox.get()

    own = link or Link()
    known = len(host.incoming._queue) + len(host.incoming._arriving)
    (thread := threading.Thread(target=send)).start()
    stack.callback(thread.join)
    stack.callback(own.close)
    until(lambda: has_entered.is_set() or len(host.incoming._queue) + len(host.incoming._arriving) > known)
    return has_entered


def test_updates_for_a_later_round_leave_room_for_this_one(tmp_path):
    host = Host(tmp_path)
    with contextlib.ExitStack() as stack:
        early = [enter(host, stack, 1) for _ in range(4)]
        present = [enter(host, stack, 0) for _ in range(2)]
        assert until(lambda: all(one.is_set() for one in present))
        assert sum(one.is_set() for one in early) == 2


def test_senders_that_dawdle_give_way_to_one_that_waits(tmp_path):
    host, links = Host(tmp_path), [Link() for _ in range(4)]
    with contextlib.ExitStack() as stack:
        for link in links:
            assert enter(host, stack, 0, link).wait(60)
        waiting = enter(host, stack, 0)
        assert not waiting.wait(0.05)
        host.skipped_s = 8000
        assert (waiting.wait(60), bool(links[3].inbox.error), links[0].inbox.error) == (True, True, None)


@pytest.mark.parametrize("is_large", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_a_newcomer_can_always_reach_the_base_from_what_is_kept(tmp_path, is_large):
    """The eighth round, which makes a snapshot, has no usable update."""
    host = Host(tmp_path, is_large)
    for version in range(1, 19):
        host.deliver(host.deal(1), 0.01 * (noise(version) - host.base()) if version != 8 else torch.zeros(TOTAL))
        host.merger.next_round()
        first, *rest = host.state.way(())
        own = shutil.copyfile(host.store.folder / first.base.name, tmp_path / "own")
        for merged in filter(None, (one.merged for one in rest)):
            advance(own, host.store.folder / merged.name, tmp_path / "next", SIZES)
            os.replace(tmp_path / "next", own)
        assert torch.equal(read_base(own), host.base())
        assert len(host.store.names()) <= (10 if is_large else 19)


def test_a_base_that_is_cut_short_is_named(tmp_path):
    os.truncate(Host(tmp_path).generations.present / BASE, 8)
    with pytest.raises(PotluckError, match="are damaged"):
        Host(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"dealt": 0', '"dealt": null', "at rounds.dealt"),
        ('"generations": [{"version": 0', '"generations": [{"version": 1', "its rounds and its weights do not agree"),
    ],
)
def test_damage_to_the_hosts_record_is_named(tmp_path, old, new, message):
    path = Host(tmp_path).terms.state / "crowd.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(PotluckError, match=message):
        Host(tmp_path)


def test_a_large_run_that_the_first_release_began_goes_on_with_less(tmp_path):
    """That release kept more, and had no snapshot of a round that changed nothing."""
    host = Host(tmp_path, is_large=False)
    for version in range(1, 10):
        host.deliver(host.deal(1), 0.01 * (noise(version) - host.base()))
        host.merger.next_round()
    before, folder = host.base(), host.generations.present
    (folder / BASE).rename(folder / "base.bin")
    (host.store.folder / host.state.generations[8].base.name).unlink()
    host = Host(tmp_path, is_large=True)
    assert torch.equal(host.base(), before)
    host.deliver(host.deal(1), -0.01 * before)
    assert host.merger.next_round()["updates"] == 1
    assert (host.base().norm() < before.norm(), len(host.state.generations)) == (True, 9)
