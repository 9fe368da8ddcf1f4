"""Every Triton kernel compiles for a common card, and fits its shared memory. `make test-kernels` has five kinds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]


def test_every_kernel_compiles_for_a_common_card():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(TESTS.parent / "build" / "triton")
    command = [sys.executable, TESTS / "compile_kernels.py", "sm_86"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
