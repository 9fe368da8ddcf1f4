"""Direct transfers, on this system and on an imitation of Windows."""

import contextlib
import functools
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from processes import forked

PAGE, PAGES = 4096, 6


@contextlib.contextmanager
def opened(folder):
    """A direct file, and its bytes. potluck is imported only now, as an imitation replaces it."""
    from potluck.memory.buffers import allocate
    from potluck.memory.disk_file import DiskFile

    data = allocate(PAGES * PAGE).random_(generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as raw, contextlib.closing(DiskFile(raw, direct=True)) as file:
        file.write(0, data)
        yield file, data, allocate(len(data))


def threads_read_at_once(folder):
    from potluck.memory import disk_file

    together, real = threading.Barrier(PAGES, timeout=60), disk_file._seek_and_transfer

    def transfer(handle, view, offset, write):
        together.wait()  # which never returns if readers take turns
        return real(handle, view, offset, write)

    with opened(folder) as (file, data, into), pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_file, "_seek_and_transfer", transfer)
        with ThreadPoolExecutor(PAGES) as threads:
            counts = threads.map(lambda at: file.read(at, into[at : at + PAGE], PAGE), range(0, len(data), PAGE))
        assert (list(counts), file.direct) == ([PAGE] * PAGES, True)
        assert torch.equal(into, data)
        patch.undo()
        assert file.read(PAGE, into, len(into)) == len(data) - PAGE


def an_unaligned_read_is_served_by_the_page_cache(folder):
    with opened(folder) as (file, data, into):
        assert file.read(5, into[1:101], 100) == 100
        assert torch.equal(into[1:101], data[5:105])


CHECKS = [threads_read_at_once, an_unaligned_read_is_served_by_the_page_cache]


@pytest.fixture
def folder(own_cache):
    with opened(own_cache) as (file, _, _):
        if not file.direct and sys.platform == "linux":
            pytest.skip("this file system has no direct transfers")
    return own_cache


@pytest.mark.parametrize("check", CHECKS)
def test_here(check, folder):
    check(folder)


def on_windows(folder):
    from install.systems import windows

    windows()
    for check in CHECKS:
        check(folder)
    sys.exit(0)


@pytest.mark.skipif(sys.platform != "linux", reason="imitates on Linux")
def test_on_an_imitation_of_windows(folder):
    code, _, err = forked(prepare=functools.partial(on_windows, folder))
    assert code == 0, err
