import functools
import os

import pytest
import torch

from potluck.backends import discovery
from potluck.backends.discovery import _has_amd_card, find_accelerators
from potluck.errors import UsageError
from potluck.options import Resources
from processes import forked


@pytest.fixture(autouse=True)
def torch_finds_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(discovery, "_has_nvidia_card", lambda: False)
    monkeypatch.setattr(discovery, "_has_amd_card", lambda: False)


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


@pytest.mark.parametrize(
    ("built_for", "message"), [(None, r"built without ROCm\. Install"), ("7.1", "groups render and video")]
)
def test_an_amd_card_that_torch_cannot_use(monkeypatch, built_for, message):
    monkeypatch.setattr(discovery, "_has_amd_card", lambda: True)
    monkeypatch.setattr(torch.version, "hip", built_for)
    with pytest.warns(UserWarning, match=message):
        assert find_accelerators("auto") == []


def test_a_processors_own_graphics_are_not_an_amd_card(tmp_path):
    size = tmp_path / "sys/class/drm/card1/device/mem_info_vram_total"
    size.parent.mkdir(parents=True)
    size.write_text(f"{16 << 30}\n")
    assert not _has_amd_card(tmp_path)
    (tmp_path / "dev/kfd").mkdir(parents=True)
    assert _has_amd_card(tmp_path)
    size.write_text(f"{512 << 20}\n")
    assert not _has_amd_card(tmp_path)


def _torch_built_for(version):
    torch.version.cuda, torch.cuda.is_available = version, lambda: False


@pytest.mark.parametrize(
    ("device", "built_for", "status", "message"),
    [
        ("tpu", None, 2, "error: cannot read the device 'tpu'. Use auto"),
        ("cuda", "13.0", 2, "update the driver (535.54.03) to one for CUDA 13.0"),
        ("auto", None, 0, "built without CUDA. Install a build of torch"),
    ],
)
def test_the_command_gives_the_cure(tiny, tmp_path, device, built_for, status, message):
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\nif [ "$1" = -L ]; then echo "GPU 0: RTX 3060"; else echo 535.54.03; fi\n')
    tool.chmod(0o755)
    arguments = "run", tiny("llama"), "abc", "--raw", "--max-tokens", 1, "--device", device
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    code, _, err = forked(*arguments, env=environment, prepare=functools.partial(_torch_built_for, built_for))
    assert (code, " ".join(err.split()).count(message)) == (status, 1), err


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
