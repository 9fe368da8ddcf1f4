import os
import threading
from dataclasses import replace

import pytest
import torch

from potluck.checkpoint.tensors import StoredTensor
from potluck.formats import F32
from potluck.memory.disk import Reader
from potluck.memory.pager import Pager
from potluck.memory.preload import Preload
from potluck.memory.tier import Tier
from potluck.memory.tiles import cut
from potluck.units import KIB, MIB

ROWS, HEADER_BYTES = 200, 24  # a row is 1 KiB, and the file ends inside a page


def write(path, seed):
    data = torch.randint(
        256, (HEADER_BYTES + ROWS * KIB,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(data.numpy().tobytes())
    return data


@pytest.fixture
def stored(tmp_path):
    write(tmp_path / "weights", seed=0)
    return StoredTensor("w", (ROWS, 256), F32, tmp_path / "weights", HEADER_BYTES)


def preloaded(stored, limit_bytes=MIB):
    preload = Preload(str(stored.path), limit_bytes)
    with preload.reading():
        for thread in threading.enumerate():
            if thread.name == "potluck-preload":
                thread.join()
    return preload


def start(stored, preload, tile_bytes=16 * KIB):
    """Check every byte that a pager serves, and return how many it read itself."""
    matrix, reader, tier = cut([stored], tile_bytes), Reader(), Tier(MIB)
    pager = Pager([matrix], reader, tier)
    tier.rebalance()
    pager.adopt(preload)
    preload.remember(list(pager.resident_slabs()))
    served = b"".join(data.view(torch.float32).numpy().tobytes() for _, data in pager.read(matrix))
    assert served == stored.path.read_bytes()[stored.offset : stored.offset + stored.size_bytes]
    assert pager.held_bytes == pager.full_bytes
    reader.close()
    return reader.bytes_read


def test_a_second_start_reads_nothing_itself(stored):
    assert start(stored, preloaded(stored)) >= stored.size_bytes
    preload = preloaded(stored)
    assert preload.held_bytes >= stored.size_bytes
    assert (start(stored, preload), preload.held_bytes) == (0, 0)


def test_it_stays_inside_its_limit(stored):
    start(stored, preloaded(stored))
    preload = preloaded(stored, 100 * KIB)
    assert 60 * KIB < preload.held_bytes <= 100 * KIB
    assert 0 < start(stored, preload) < stored.size_bytes


def test_a_file_that_changes_after_it_was_read_is_read_again(stored):
    start(stored, preloaded(stored))
    preload, before = preloaded(stored), stored.path.stat()
    write(stored.path, seed=1)
    if os.name != "nt":  # where Python gives no other time that follows writes
        os.utime(stored.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(stored, preload) >= stored.size_bytes


@pytest.mark.parametrize("shift_bytes", [-8, -1, 4096])
def test_an_outdated_list_supplies_no_wrong_byte(stored, shift_bytes):
    start(stored, preloaded(stored))
    moved = replace(stored, offset=stored.offset + shift_bytes, shape=(ROWS - 8, 256))
    start(moved, preloaded(stored))
    start(moved, preloaded(stored), tile_bytes=32 * KIB)


def test_a_file_that_is_gone_is_no_error(stored):
    start(stored, preloaded(stored))
    stored.path.unlink()
    assert preloaded(stored).held_bytes == 0
