import ctypes
import itertools
import random
import threading
from concurrent.futures import wait
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from potluck.checkpoint.tensors import StoredTensor
from potluck.errors import ReadError
from potluck.formats import F32
from potluck.memory import expert_cache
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

    def read_view(self, stored, buffer):
        assert self.going.wait(30)
        self.offsets.append(stored.offset)
        if stored.offset in self.failing:
            raise ReadError("the disk failed")
        return super().read_view(stored, buffer)


class Mixture:
    """Layers of experts that are two matrices and three tiles each. Those of a `wide` layer are larger."""

    def __init__(self, path, slots, wide=()):
        self.pairs, offset = {}, 12
        for layer, expert in itertools.product(range(LAYERS), range(EXPERTS)):
            for rows in 16, 8 if layer in wide else 5:
                matrix = cut([StoredTensor("w", (rows, 256), F32, path, offset)], 8 * KIB, sparse=True)
                self.pairs.setdefault((layer, expert), []).append(replace(matrix, layer=str(layer), expert=expert))
                offset += rows * KIB + 1020
        self.reader, self.tier = Watched(), Tier(slots * SLOT_BYTES)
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


@given(st.booleans(), st.integers(0, 32), st.lists(st.tuples(KINDS, st.integers(0, 35), SOME, SOME), max_size=20))
@example(False, 0, [("waves", 0, [1, 2, 3], [4]), ("waves", 1, [0, 5, 4], [1]), ("resize", 35, [0], [0])])
def test_right_bytes_inside_the_budget_whatever_is_chosen_or_guessed(path, is_large, slots, actions):
    with pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr("potluck.memory.tiles.WHOLE_EXPERT_BYTES", 22 * KIB)
        mixture = Mixture(path, slots, wide=[1])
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
    assert len(mixture.cache._reads) == 4 > expert_cache._THREADS
    mixture.use(1, [9])
    mixture.reader.going.set()
    mixture.finish_reads()
    assert len(mixture.reader.offsets) <= 6 + 3 * expert_cache._THREADS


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
