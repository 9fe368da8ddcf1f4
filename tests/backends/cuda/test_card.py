"""Opening a card, and its graphs. Without a card, a model of torch's rules for graphs stands in."""

import contextlib
import gc
import itertools
import sys
import sysconfig
import types
import warnings
import weakref

import pytest
import torch

from cards import REAL, kernel_card
from potluck.backends.cuda import backend
from potluck.backends.cuda.backend import Cuda
from potluck.backends.cuda.graphs import Graphs
from potluck.backends.cuda.requirements import kernel_obstacle
from potluck.backends.verdicts import Verdict, run_trial

triton = pytest.importorskip("triton")

from potluck.backends.cuda import kernels, probe  # noqa: E402

PASSED = Verdict("passed", "")
needs_a_card = pytest.mark.skipif(not REAL, reason="needs a card")


def launches(card):
    probe.probe(card)


class Graph:
    """As in torch, a pool cannot be used again once its last graph has gone."""

    invalid = False

    def __init__(self, pools):
        self._pools, self.replays = pools, 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert pool not in self._pools or self._pools[pool], "use_count > 0"
        self._pools.setdefault(pool or object(), weakref.WeakSet()).add(self)
        self.pool = lambda: pool

    def capture_end(self):
        if Graph.invalid:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        self.replays += 1


@pytest.fixture
def pretended(monkeypatch):
    """torch sees an RTX 3060. This gives each graph pool's living graphs."""
    pools = {}
    stand_ins = {
        "get_device_name": lambda index: "RTX 3060",
        "get_device_capability": lambda index: (8, 6),
        "get_device_properties": lambda index: types.SimpleNamespace(multi_processor_count=28),
        "CUDAGraph": lambda: Graph(pools),
        "is_current_stream_capturing": lambda: False,
        "graph_pool_handle": itertools.count(1).__next__,
        **dict.fromkeys(("Stream", "stream", "device"), contextlib.nullcontext),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(Cuda, "warm_up", lambda self: None)
    monkeypatch.setattr(kernels, "Kernels", lambda card: "kernels")
    monkeypatch.setattr(probe, "probe", lambda card: torch.ones(1))
    backend._go_without_triton.cache_clear()
    return pools


def trusting_card():
    card = Cuda(0)
    card.verdicts["replay of graphs"] = PASSED
    return card


@pytest.mark.filterwarnings("error")
def test_a_card_that_can_run_the_kernels_gets_them(pretended):
    assert Cuda(0).kernels == "kernels"


def test_a_card_without_them_says_so_once(pretended, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert (Cuda(0).kernels, Cuda(0).kernels) == (None, None)
    assert ["Triton is not installed. Install triton." in str(one.message) for one in said] == [True]


def test_each_lack_has_its_cure(monkeypatch, tmp_path):
    card = kernel_card()
    assert kernel_obstacle(card, (7, 5)) is None
    assert "capability is 6.1" in kernel_obstacle(card, (6, 1))
    monkeypatch.setattr(card, "launch", lambda *_: None)
    assert "wrong result" in kernel_obstacle(card, (8, 6))
    monkeypatch.setattr(card, "launch", lambda *_: 1 / 0)
    assert "(ZeroDivisionError: division by zero). Update the driver" in kernel_obstacle(card, (8, 6))
    monkeypatch.setattr(triton, "__version__", "3.2.0")
    assert "3.2.0 is too old" in kernel_obstacle(card, (8, 6))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    assert f"Install python3.{sys.version_info.minor}-dev" in kernel_obstacle(card, (8, 6))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "Install gcc" in kernel_obstacle(card, (8, 6))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "triton", None)
        assert "Install triton-rocm" in kernel_obstacle(card, None)
        patch.setattr(sys, "platform", "win32")
        assert "Install triton-windows" in kernel_obstacle(card, (8, 6))


def test_graphs_share_a_pool_while_one_lives(pretended):
    card, collecting = trusting_card(), []
    replays = [card.capture(lambda: collecting.append(gc.isenabled())) for _ in range(3)]
    replays[1]()
    assert sorted(graph.replays for graph in pretended[1]) == [0, 0, 1]
    assert (collecting, gc.isenabled()) == ([False] * 3, True)
    del replays
    card.capture(lambda: None)
    assert list(pretended) == [1, 2]


def test_work_that_cannot_be_captured_is_queued_as_usual(pretended, monkeypatch):
    def full():
        raise torch.OutOfMemoryError("CUDA out of memory")

    def waiting():
        monkeypatch.setattr(Graph, "invalid", True)
        raise RuntimeError("operation not permitted when stream is capturing")

    card, ended = trusting_card(), []
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *pool: ended.append(pool), raising=False)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)
    assert (card.capture(full), [*card.verdicts.values()]) == (full, [PASSED])
    with pytest.warns(UserWarning, match="replay of graphs failed .*not permitted"):
        assert card.capture(waiting) is waiting
    assert (card.capture(print), ended) == (print, [(0, 2)])


def test_the_trial_catches_a_replay_that_does_nothing(pretended, monkeypatch):
    graphs = Graphs(torch.device("cpu"))
    assert run_trial(graphs.trial).outcome == "wrong"
    monkeypatch.setattr(graphs, "capture", lambda work: work)
    assert run_trial(graphs.trial).detail.startswith("error 0,")


def test_an_upload_cannot_be_captured(pretended, monkeypatch):
    card = trusting_card()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.warns(UserWarning, match="stale values"):
        card.capture(lambda: card.upload(torch.ones(1)))


@needs_a_card
def test_real_graphs_outlive_one_another():
    card = Cuda(0)
    x, total = torch.eye(64, device=card.device), torch.zeros(64, 64, device=card.device)

    def work():
        total.add_(x @ x)

    work()
    for _ in range(2):
        replays = [card.capture(work) for _ in range(100)]
        del replays[::2]
        card.release()
        for replay in replays:
            replay()
        del replays, replay
    assert (total.trace().item(), card.verdicts["replay of graphs"].outcome) == (64 * 101, "passed")


@needs_a_card
def test_real_uploads_and_limits():
    card, source = Cuda(0), torch.zeros(1000)
    copies = [card.upload(source.add_(1)) for _ in range(50)]
    assert [copy[-1].item() for copy in copies] == list(range(1, 51))
    card.release()
    card.limit(1 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        card.allocate(1 << 30)
    card.limit(None)
    card.allocate(1 << 30)
