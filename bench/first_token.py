"""The time to the first pass and to the first token, on sparse checkpoints with the shapes of very large models.

Their weights are holes, which read as zeros faster than any disk could. So the times are potluck's own.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from bench import report
from bench.cap import RunFailed
from bench.shapes import LLAMA_70B, QWEN_235B, SMALL_LLAMA, SMALL_QWEN, Shape, lay_out_folder, lay_out_gguf
from bench.tools import WORK, log
from potluck.checkpoint.tensors import StoredTensor

# The size of a shard as each is published, and the number of parts in GGUF.
SPLITS = {LLAMA_70B: (5_000_000_000, 2), QWEN_235B: (4_000_000_000, 3)}
SHAPES = {shape.name: shape for shape in SPLITS}
CONTAINERS = ("safetensors", "gguf")
_CAP = "4GiB"


def run(options: Namespace) -> None:
    rows = []
    for shape in map(SHAPES.get, options.shapes):
        for kind in options.containers:
            with tempfile.TemporaryDirectory(dir=WORK) as scratch:
                cache = _cache_with_kernels(Path(scratch), shape, kind)
                tensors = lay_out(Path(scratch, "model"), shape, kind, *SPLITS[shape])
                first, second = (_start(Path(scratch, "model"), cache) for _ in range(2))
            size = f"{sum(tensor.size_bytes for tensor in tensors) / 1e9:.0f} GB"
            counts = [f"{len(tensors):,}", str(len({tensor.path for tensor in tensors}))]
            rows.append([shape.name, kind, size, *counts, *(f"{seconds:.1f}" for seconds in (*first, *second))])
            log("  " + ", ".join(rows[-1]))
    times = [f"{start} start: first {event}" for start in ("First", "Second") for event in ("pass", "token")]
    header = ["Shape", "Stored as", "Size", "Tensors", "Files", *times]
    report.table(f"Seconds from the command's start, with --ram {_CAP}, one run", header, rows)


def lay_out(
    folder: Path, shape: Shape, kind: str, shard_bytes: int | None = None, parts: int = 1
) -> list[StoredTensor]:
    folder.mkdir()
    if kind == "gguf":
        return lay_out_gguf(folder / "model.gguf", shape, parts)
    return lay_out_folder(folder, shape, shard_bytes)


def _cache_with_kernels(scratch: Path, shape: Shape, kind: str) -> Path:
    """One that knows this machine and no model. Kernels are compiled once for a machine, whatever the model's size."""
    lay_out(scratch / "small", SMALL_QWEN if shape.experts else SMALL_LLAMA, kind)
    _start(scratch / "small", WORK / "cache")
    shutil.copytree(WORK / "cache" / "kernels", scratch / "cache" / "kernels")
    return scratch / "cache"


def _start(model: Path, cache: Path) -> tuple[float, float]:
    """The seconds until the first pass begins, and until the first token."""
    command = [sys.executable, "-m", "potluck", "run", model, "Hi", "--max-tokens", "1", "--json"]
    command += ["--device", "cpu", "--ram", _CAP]
    variables, start = os.environ | {"POTLUCK_CACHE": str(cache)}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables) as process:
        assert process.stdout
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        raise RunFailed(errors.decode()[-600:])
    return seconds - json.loads(line)["first_token_s"], seconds
