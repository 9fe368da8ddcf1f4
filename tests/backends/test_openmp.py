"""Kernels on torch's own threads. `make test-wine` runs these on Intel's OpenMP."""

import ctypes
import threading

import pytest
import torch

from potluck.backends.cpu import jit, openmp

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")


@pytest.mark.parametrize("threads", [1, 3])
def test_each_thread_of_torchs_team_gets_the_argument(threads):
    calls = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def record(argument):
        calls.append((openmp.find("omp_get_thread_num")(), argument, threading.get_ident()))

    openmp.parallel()(record, 1 << 40, threads, 0)
    assert sorted(call[:2] for call in calls) == [(number, 1 << 40) for number in range(threads)]
    assert len({call[2] for call in calls}) == threads


def test_the_library_is_the_one_that_torch_uses():
    torch.set_num_threads(3)
    assert openmp.find("omp_get_max_threads")() == 3


def test_idle_threads_sleep_and_then_spin_again():
    if not (spin_ms := openmp.find("kmp_get_blocktime")):
        pytest.skip("GNU's OpenMP has no such setting")
    before = spin_ms()
    openmp.find("kmp_set_blocktime")(7)
    with jit.sleeping_when_idle():
        assert spin_ms() == 0
    assert spin_ms() == 7
    openmp.find("kmp_set_blocktime")(before)
