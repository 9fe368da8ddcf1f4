import functools
import sys

import torch

from install.systems import forget_potluck, windows
from processes import forked


def report(prepare, **env):
    code, out, err = forked("doctor", env=env, prepare=prepare)
    assert code == 0, err
    return {line[:14].strip(): line[14:] for line in out.splitlines()}


def _in_a_container():
    from potluck.memory import process

    process.cgroup_limits = lambda *_: [(1 << 62, 0), (2 << 30, 1 << 30)]


def test_a_sound_install_and_no_secret(own_cache):
    secrets = dict.fromkeys(("HF_TOKEN", "POTLUCK_API_KEY", "https_proxy", "HF_ANYTHING", "OTHER"), "hunter2")
    found = report(_in_a_container, HOME=str(own_cache.parent), **secrets)
    assert not [line for line in found.values() if "FAILED" in line or "MISSING" in line or "hunter2" in line]
    assert "HF_TOKEN is set" in found["Settings"]
    assert f"torch {torch.__version__}," in found["Libraries"]
    assert found["Memory"].endswith("with a container limit of 2 GiB; 1 GiB available")
    assert found["Cache"].startswith(f"~/{own_cache.name}, on ")
    assert found["Pools"].startswith("[net] is installed: hivemind 1.")


def test_on_windows():
    found = report(windows)
    assert not [line for line in found.values() if "FAILED" in line]
    assert (found["Direct reads"], "WSL2" in found["Pools"]) == (report(None)["Direct reads"], True)


def _without(*names):
    forget_potluck()
    sys.modules.update(dict.fromkeys(names))


def test_a_broken_install():
    found = report(functools.partial(_without, "torch", "typer", "hivemind"))
    failed = {label for label, line in found.items() if line.startswith("FAILED")}
    assert failed == {"Direct reads", "Kernels", "Accelerators", "Imports"}
    assert ("torch" in found["Kernels"], "[net]" in found["Pools"].partition("not available")[2]) == (True, True)
