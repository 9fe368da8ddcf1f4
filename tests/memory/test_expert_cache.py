import ctypes
import errno
import itertools
import os
import random
import sys
import threading
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import ReadError
from potluck.formats import F32
from potluck.memory import aio, read_queue
from potluck.memory.buffers import allocate_pages
from potluck.memory.disk import Reader
from potluck.memory.pager import Pager
from potluck.memory.tier import Tier
from potluck.memory.tiles import cut
from potluck.units import KIB, MIB

DATA = random.Random(0).randbytes(2 * MIB)
LAYERS, EXPERTS = 3, 10
SLOT_BYTES = 36 * KIB  # for tiles of 8, 8 and 5 KiB, wherever they lie


@pytest.fixture(scope="module")
def path(own_cache):
    path = own_cache / "experts.bin"
    path.write_bytes(DATA)
    return path


class Watched(Reader):
    """Lists its reads, and holds them while `going` is clear."""

    def __init__(self):
        super().__init__()
        self.offsets, self.failing, self.going = [], set(), threading.Event()
        self.going.set()

    def direct_file(self, tensors):
        return None

    def read_view(self, stored, buffer):
        assert self.going.wait(30)
        self.offsets.append(stored.offset)
        if stored.offset in self.failing:
            raise ReadError("the disk failed")
        return super().read_view(stored, buffer)


class Kernel:
    """In place of the system's queue. It reads only when it is waited for, and then everything, as some disks do."""

    def __init__(self):
        self.pending, self.offsets, self.results = {}, [], {}
        self.most, self.blocks, self.is_closed = aio.CAPACITY, False, False

    def submit(self, requests):
        taken = dict(itertools.islice(requests.items(), self.most))
        self.pending |= taken
        self.offsets += [offset for _, _, _, offset in taken.values()]
        return len(taken)

    def finished(self, wait):
        assert self.pending or not wait, "this would never return"
        ended, self.pending = (self.pending, {}) if wait or self.blocks else ({}, self.pending)
        return [(tag, self._read(*request)) for tag, request in ended.items()]

    def close(self):
        self.is_closed = True

    def _read(self, descriptor, address, size_bytes, offset):
        count = self.results.get(offset, size_bytes)
        return (
            os.preadv(descriptor, [(ctypes.c_char * size_bytes).from_address(address)], offset)
            if count > 4096
            else count
        )


@pytest.fixture
def kernel(path, monkeypatch):
    with closing(Reader()) as reader:
        if not hasattr(os, "preadv") or not reader.direct_file([StoredTensor("w", (1,), F32, path, 0)]):
            pytest.skip("needs direct reads")
    kernel = Kernel()
    monkeypatch.setattr(read_queue, "_idle_contexts", [])
    monkeypatch.setattr(aio, "Context", lambda: kernel)
    return kernel


class Counted(Watched):
    """Leaves to the kernel what it can, and lists the other reads."""

    direct_file = Reader.direct_file


class Mixture:
    """Layers of experts that are two matrices and three tiles each. Those of a `wide` layer are larger."""

    def __init__(self, path, slots, wide=(), reader=Watched):
        self.pairs, offset = {}, 12
        for layer, expert in itertools.product(range(LAYERS), range(EXPERTS)):
            for rows in 16, 8 if layer in wide else 5:
                matrix = cut([StoredTensor("w", (rows, 256), F32, path, offset)], 8 * KIB, sparse=True)
                self.pairs.setdefault((layer, expert), []).append(replace(matrix, layer=str(layer), expert=expert))
                offset += rows * KIB + 1020
        self.reader, self.tier = reader(), Tier(slots * SLOT_BYTES)
        self.pager = Pager([matrix for pair in self.pairs.values() for matrix in pair], self.reader, self.tier)
        self.cache = self.pager.experts
        self.tier.rebalance()

    def entries(self, layer, experts):
        return [self.cache.entry_of(self.pairs[layer, expert][0]) for expert in experts]

    def waves(self, layer, experts, guesses=(), share=1.0, tokens=1):
        shares = dict.fromkeys(self.entries(layer, experts), share)
        return self.cache.waves(shares, tokens, self.entries((layer + 1) % LAYERS, guesses))

    def use(self, layer, experts, **named):
        """Check every byte, and return how many tiles were read meanwhile."""
        before, served = len(self.reader.offsets), []
        for wave in self.waves(layer, experts, **named):
            served += wave
            for entry in wave:
                for tile, address in zip(entry.tiles, entry.addresses, strict=True):
                    assert ctypes.string_at(address, tile.stored.size_bytes) == bytes_of(tile)
        assert sorted(map(id, served)) == sorted(map(id, self.entries(layer, experts)))
        return len(self.reader.offsets) - before

    def read(self, layer, expert):
        for matrix in self.pairs[layer, expert]:
            served = [(tile, data.numpy().tobytes()) for tile, data in self.pager.read(matrix)]
            assert served == [(tile, bytes_of(tile)) for tile in matrix.tiles]

    def finish_reads(self):
        wait([future for future in self.cache._reads.values() if not future.cancelled()])


def bytes_of(tile):
    return DATA[tile.stored.offset :][: tile.stored.size_bytes]


SOME = st.lists(st.integers(0, EXPERTS - 1), min_size=1, unique=True)
KINDS = st.sampled_from(["waves", "waves", "waves", "expect", "read", "resize", "resize", "load", "abandon", "reset"])


@pytest.mark.parametrize("reader", [Watched, Counted], ids=["threads", "the system's queue"])
@given(st.booleans(), st.integers(0, 32), st.lists(st.tuples(KINDS, st.integers(0, 35), SOME, SOME), max_size=20))
@example(False, 0, [("waves", 0, [1, 2, 3], [4]), ("waves", 1, [0, 5, 4], [1]), ("resize", 35, [0], [0])])
def test_right_bytes_inside_the_budget_whatever_is_chosen_or_guessed(path, reader, is_large, slots, actions):
    with pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr("potluck.memory.tiles.WHOLE_EXPERT_BYTES", 22 * KIB)
        mixture = Mixture(path, slots, wide=[1], reader=reader)
    pager, tiles = mixture.pager, [tile for pair in mixture.pairs.values() for one in pair for tile in one.tiles]
    for kind, number, chosen, guesses in actions:
        layer = number % LAYERS
        places, moves = {tile: data.data_ptr() for tile in tiles if (data := pager.peek(tile)) is not None}, pager.moves
        if kind == "waves" and not (is_large and layer == 1):
            mixture.use(layer, chosen, guesses=guesses)
        elif kind in ("waves", "expect", "read"):
            if kind != "read":
                pager.expect({matrix: 0.5 for expert in chosen for matrix in mixture.pairs[layer, expert]})
            for expert in chosen if kind == "waves" else guesses:
                mixture.read(layer, expert)
        elif kind == "resize":
            mixture.tier.capacity_bytes = number * SLOT_BYTES
            mixture.tier.rebalance()
        elif kind == "load":
            list(pager.load())
        elif kind == "abandon":
            next(mixture.waves(0, chosen, guesses))
        else:
            pager.reset()
        assert pager.held_bytes <= max(mixture.tier.capacity_bytes, pager.least_bytes)
        resident = {tile: data for tile in tiles if (data := pager.peek(tile)) is not None}
        assert all(data.numpy().tobytes() == bytes_of(tile) for tile, data in resident.items())
        assert pager.moves > moves or all(resident[tile].data_ptr() == place for tile, place in places.items())
    pager.close()
    assert pager.held_bytes == 0
    mixture.reader.close()


def test_the_experts_used_most_stay_and_a_prompt_leaves_them_so(path):
    mixture = Mixture(path, 15)
    for token in range(40):
        for layer in range(LAYERS):
            mixture.use(layer, [7, 8, token % 7])
    for layer in range(LAYERS):
        mixture.use(layer, range(EXPERTS), share=0.3, tokens=16)
    assert [mixture.use(layer, [7, 8]) for layer in range(LAYERS)] == [0, 0, 0]


def test_resident_experts_are_served_while_the_others_are_being_read(path):
    mixture = Mixture(path, 12)
    mixture.use(0, [3, 5])
    mixture.reader.going.clear()
    waves = mixture.waves(0, [1, 3, 4, 5])
    assert next(waves) == mixture.entries(0, [3, 5])
    mixture.reader.going.set()
    mixture.finish_reads()
    assert list(waves) == [mixture.entries(0, [1, 4])]  # so both were queued before the first wave


def test_a_right_guess_is_read_once_and_early(path):
    mixture = Mixture(path, 12)
    mixture.use(0, [1], guesses=[2, 3])
    mixture.finish_reads()
    assert (len(mixture.reader.offsets), mixture.use(1, [2, 3, 4])) == (9, 3)


def test_a_wrong_guess_that_has_not_begun_is_not_read(path):
    mixture = Mixture(path, 12)
    mixture.use(0, [1])
    mixture.use(1, [9])
    mixture.reader.going.clear()
    mixture.use(0, [1], guesses=[2, 3, 4, 5])
    assert len(mixture.cache._reads) == 4 > read_queue.THREADS
    mixture.use(1, [9])
    mixture.reader.going.set()
    mixture.finish_reads()
    assert len(mixture.reader.offsets) <= 6 + 3 * read_queue.THREADS


def test_a_failed_read_is_an_error_only_once_its_expert_is_chosen(path):
    mixture = Mixture(path, 12)
    mixture.reader.failing = {mixture.pairs[1, 2][1].tiles[0].stored.offset}
    mixture.use(0, [1], guesses=[2])
    mixture.finish_reads()
    mixture.use(1, [3])
    with pytest.raises(ReadError, match="the disk failed"):
        mixture.use(1, [2, 3])
    mixture.pager.reset()
    mixture.reader.failing = set()
    mixture.use(1, [2, 3])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the queue")
def test_the_system_reads_into_memory_and_reports_each_result(path):
    try:
        context = aio.Context()
    except OSError:
        pytest.skip("this system forbids it")
    memory = allocate_pages(16 * KIB)
    address = read_queue.address_of(memory)
    with path.open("rb") as file:
        middle, end = (file.fileno(), address, 8 * KIB, MIB), (file.fileno(), address + 8 * KIB, 8 * KIB, 2 * MIB - 100)
        assert context.submit({7: middle, 1 << 40: end, 9: (9999, address, KIB, 0)}) == 2
        results = {}
        while len(results) < 2:
            results.update(context.finished(wait=True))
    assert (results, context.finished(wait=False)) == ({7: 8 * KIB, 1 << 40: 100}, [])
    assert memory[: 8 * KIB + 100] == DATA[MIB:][: 8 * KIB] + DATA[-100:]
    context.close()


def test_guesses_go_to_the_kernel_once_the_chosen_have_arrived_and_before_those_are_computed(path, kernel):
    mixture = Mixture(path, 12, reader=Counted)
    mixture.use(0, [3])
    waves = mixture.waves(0, [1, 3, 4], guesses=[5, 6])
    assert (next(waves), len(kernel.pending)) == (mixture.entries(0, [3]), 6)
    assert (next(waves), len(kernel.pending), len(kernel.offsets)) == (mixture.entries(0, [1, 4]), 6, 15)
    mixture.use(1, [5, 6])
    assert (len(kernel.offsets), mixture.reader.offsets) == (15, [])
    assert mixture.reader.bytes_read == sum(
        tile.span_bytes for entry in mixture.entries(0, [1, 3, 4]) + mixture.entries(1, [5, 6]) for tile in entry.tiles
    )


@pytest.mark.parametrize(("is_fast", "begun"), [(False, [2, 2, 2]), (True, [2, 3, 4])])
def test_more_guesses_begin_only_if_the_disk_runs_out_of_work(path, kernel, is_fast, begun):
    mixture, counts = Mixture(path, 20, reader=Counted), []
    mixture.use(0, [0])
    for first in 0, 3, 6:
        kernel.blocks, before = False, len(kernel.offsets)
        mixture.use(0, [0], guesses=[(first + rank) % EXPERTS for rank in range(5)])
        counts.append((len(kernel.offsets) - before) // 3)
        kernel.blocks = is_fast
        mixture.use(0, [0])
        for entry in mixture.entries(1, range(EXPERTS)):
            mixture.cache._evict(entry)
    assert counts == begun


@pytest.mark.parametrize("result", [-errno.EIO, 4096, "refused"])
def test_what_the_kernel_does_not_read_whole_is_read_plainly_or_reported(path, kernel, result):
    mixture = Mixture(path, 12, reader=Counted)
    offsets = [mixture.pairs[0, expert][0].tiles[1].stored.offset for expert in (1, 2)]
    if result == "refused":
        kernel.most = 1
    else:
        kernel.results = {offset // 4096 * 4096: result for offset in offsets}
    assert mixture.use(0, [1]) == 3
    mixture.reader.failing = set(offsets)
    with pytest.raises(ReadError, match="the disk failed"):
        mixture.use(0, [2])


def test_threads_read_if_the_system_has_no_queue_or_reads_inside_the_call(path, kernel, monkeypatch):
    kernel.blocks = True
    mixture = Mixture(path, 4, reader=Counted)
    reads = [mixture.use(layer, [expert]) for layer, expert in mixture.pairs]
    assert (reads[0], reads[-1]) == (0, 3)

    def forbidden():
        raise PermissionError

    monkeypatch.setattr(aio, "Context", forbidden)
    assert Mixture(path, 4, reader=Counted).use(0, [1]) == 3


def test_a_reset_waits_for_the_kernel_and_drops_its_queue_if_ctrl_c_lost_some_results(path, kernel, monkeypatch):
    mixture = Mixture(path, 12, reader=Counted)
    mixture.use(0, [1], guesses=[2])
    assert kernel.pending
    mixture.pager.reset()
    assert not kernel.pending and not kernel.is_closed

    def interrupted(wait):
        if Kernel.finished(kernel, wait):
            raise KeyboardInterrupt
        return []

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernel, "finished", interrupted)
        mixture.use(0, [3])
    mixture.pager.reset()
    assert kernel.is_closed
    mixture.use(0, [3])


def test_a_file_that_changes_between_the_kernels_reads_is_an_error(tmp_path, kernel):
    path = tmp_path / "experts.bin"
    path.write_bytes(DATA)
    mixture = Mixture(path, 12, reader=lambda: Reader(watch=True))
    list(mixture.waves(0, [1]))
    os.utime(path, ns=(1, 1))
    with pytest.raises(ReadError, match="changed while it was in use"):
        list(mixture.waves(0, [2]))


def test_the_next_run_loads_the_experts_that_were_hot(path, monkeypatch, tmp_path):
    monkeypatch.setenv("POTLUCK_CACHE", str(tmp_path))

    def start():
        mixture = Mixture(path, 8)
        mixture.cache.recall_use()
        return mixture, len(list(mixture.pager.load()))

    first, loaded = start()
    assert loaded == 0
    for token, layer in itertools.product(range(14), range(LAYERS)):
        first.use(layer, [7 + layer, 6, token % 6])
    first.pager.close()
    second, loaded = start()
    assert (loaded, [second.use(layer, [7 + layer, 6]) for layer in range(LAYERS)]) == (18, [0, 0, 0])
    (record,) = (tmp_path / "experts").iterdir()
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    assert start()[1] == 0


def test_only_what_cannot_be_evicted_counts_as_kept(path):
    for slots, kept in (8, False), (40, True):
        mixture = Mixture(path, slots)
        mixture.use(0, [1])
        tile = mixture.pairs[0, 1][0].tiles[0]
        assert isinstance(mixture.pager.peek(tile), torch.Tensor) and mixture.pager.keeps(tile) == kept


def test_slots_that_were_never_filled_do_not_hide_what_others_took(path, monkeypatch):
    monkeypatch.setattr("potluck.memory.expert_slots._LEAST_SLABS", 2)
    mixture = Mixture(path, 40)
    mixture.use(0, [1, 2])
    assert mixture.pager.held_bytes > 10 * SLOT_BYTES
    tier = Tier(100 * SLOT_BYTES, iter([0, 2 * SLOT_BYTES + 1000]).__next__)
    tier.caches.append(mixture.pager)
    before = tier.flexible_bytes
    tier.observe(untouched_bytes=mixture.pager.untouched_bytes)
    assert before - tier.flexible_bytes == 1000
