import errno
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.errors import PotluckError
from potluck.memory.blocks import BlockStore
from potluck.memory.disk_file import DiskFile
from potluck.memory.tier import Tier
from potluck.units import KIB

CPU = torch.device("cpu")
BLOCK_BYTES = 20_000
ACTIONS = st.tuples(
    st.sampled_from(["new", "write", "write", "share", "free", "squeeze"]), st.integers(0, 99), st.floats(0, 1)
)


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=8, max_size=40))
def test_blocks_keep_their_bytes_across_tiers_and_the_disk(actions):
    tiers = Tier(30 * KIB), Tier(30 * KIB)
    store, generator = BlockStore([(tier, CPU) for tier in tiers], BLOCK_BYTES), torch.Generator().manual_seed(0)
    held = []  # (a block, what it should hold)
    for action, number, share in actions:
        if action == "new" or not held:
            held.append((store.new(), torch.empty(0, dtype=torch.uint8)))
            action, number = "write", len(held) - 1
        block, expected = held[index := number % len(held)]
        if action == "write":
            offset = min(len(expected), BLOCK_BYTES - 1, number * 301)
            data = torch.randint(
                256, (max(1, int((BLOCK_BYTES - offset) * share)),), dtype=torch.uint8, generator=generator
            )
            held[index] = store.write(block, offset, data), torch.cat([expected[:offset], data])
        elif action == "share":
            block.owners += 1
            held.append((block, expected))
        elif action == "free":
            store.free(held.pop(index)[0])
        else:
            tiers[number % 2].reserve("a pass", int(30 * KIB * share))
        assert all(torch.equal(store.read(block), expected) for block, expected in held)
        assert all(tier.idle_bytes >= 0 for tier in tiers)
    for block, _ in held:
        store.free(block)
    assert [tier.state_bytes for tier in tiers] == [0, 0]
    store.clear()


def spill():
    store = BlockStore([(Tier(0), CPU)], BLOCK_BYTES)
    return store, store.write(store.new(), 0, torch.ones(100, dtype=torch.uint8))


@pytest.mark.skipif(sys.platform == "win32", reason="there it has one until its last handle closes")
def test_the_spill_file_has_no_name(own_cache):
    store, block = spill()
    assert block.memory is None
    assert store.read(block).tolist() == [1] * 100
    assert not list((own_cache / "spill").iterdir())


def test_a_full_disk(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(DiskFile, "_transfer_once", full)
    with pytest.raises(PotluckError, match=r"disk .* is full.*POTLUCK_CACHE"):
        spill()


def test_never_to_tmpfs(monkeypatch, own_cache):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(own_cache.resolve()), fstype="tmpfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with pytest.raises(PotluckError, match="tmpfs"):
        spill()
