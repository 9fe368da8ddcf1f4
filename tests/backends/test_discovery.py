import pytest
import torch

from potluck.backends import discovery
from potluck.backends.discovery import find_accelerators
from potluck.errors import UsageError
from potluck.options import Resources


@pytest.fixture(autouse=True)
def torch_finds_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(discovery, "_has_nvidia_card", lambda: False)


@pytest.mark.filterwarnings("error")
def test_auto_is_quietly_the_cpu():
    assert find_accelerators("auto") == []


@pytest.mark.parametrize(
    ("device", "message"),
    [(" CUDA:1", "no NVIDIA card"), ("mps", "Apple"), ("gpu", "cannot read"), ("cuda:0,cuda:0", "cannot read")],
)
def test_refusals(device, message):
    with pytest.raises(UsageError, match=message):
        find_accelerators(Resources.parse(None, None, device, None).device)


@pytest.mark.parametrize(
    ("built_for", "message"), [(None, r"built without CUDA\. Install"), ("13.0", "update the driver")]
)
def test_a_card_that_torch_cannot_use(monkeypatch, built_for, message):
    monkeypatch.setattr(discovery, "_has_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.warns(UserWarning, match=message):
        assert find_accelerators("auto") == []
    with pytest.raises(UsageError, match=message):
        find_accelerators("cuda")


def test_a_card_too_old_for_this_torch_is_left_out(monkeypatch):
    def open_card(index):
        if index == 0:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return index

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(discovery, "Cuda", open_card)
    with pytest.warns(UserWarning, match="cannot use cuda:0.*Install a build"):
        assert find_accelerators("auto") == [1]
