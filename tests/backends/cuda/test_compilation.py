"""Every Triton kernel compiles for each kind of card, and fits its shared memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]


def test_every_kernel_compiles_for_every_target():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(TESTS.parent / "build" / "triton")
    command = [sys.executable, TESTS / "compile_kernels.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
