"""How fast one thread reads quantised checkpoints into blocks, beside plain direct reads of the same file."""

import json
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from bench import rates, report
from bench.tools import WORK
from potluck.checkpoint.packed.repacking import whole_bytes
from potluck.checkpoint.shards import index_folder
from potluck.memory.buffers import allocate
from potluck.memory.disk import Reader
from potluck.memory.tiles import cut
from potluck.units import MIB

Tensors = dict[str, torch.Tensor]
_GROUP = 128
_MATRICES = {"dense": [(14336, 4096), (4096, 14336)], "experts": [(768, 2048), (2048, 768)] * 32}  # of 8B and 30B-A3B


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(1 << 31, shape, dtype=torch.int32)


def _turned(rows: int, columns: int) -> Tensors:
    return {"qzeros": _words(columns // _GROUP, rows // 8), "scales": torch.rand(columns // _GROUP, rows).half()}


def _gptq(rows: int, columns: int, order: Callable[[int], torch.Tensor] = torch.arange) -> Tensors:
    return {"qweight": _words(columns // 8, rows), "g_idx": order(columns).int() // _GROUP} | _turned(rows, columns)


def _awq(rows: int, columns: int) -> Tensors:
    return {"qweight": _words(columns, rows // 8)} | _turned(rows, columns)


def _compressed(rows: int, columns: int) -> Tensors:
    return {"weight_packed": _words(rows, columns // 8), "weight_scale": torch.rand(rows, columns // _GROUP).bfloat16()}


def _nvfp4(rows: int, columns: int) -> Tensors:
    scales = torch.rand(rows, columns // 16).to(torch.float8_e4m3fn)
    levels = _words(rows, columns // 8).view(torch.uint8)
    return {"weight": levels, "weight_scale": scales, "weight_scale_2": torch.ones(())}


def _mlx(rows: int, columns: int, bits: int = 4) -> Tensors:
    factors = {name: torch.rand(rows, columns // 64).bfloat16() for name in ("scales", "biases")}
    return {"weight": _words(rows, columns * bits // 32).view(torch.uint32)} | factors


_GPTQ = {"quant_method": "gptq", "bits": 4, "desc_act": False}
_SCHEMES = {
    "GPTQ": (_gptq, _GPTQ),
    "GPTQ in act-order": (lambda *shape: _gptq(*shape, torch.randperm), _GPTQ | {"desc_act": True}),
    "AWQ": (_awq, {"quant_method": "awq"}),
    "compressed-tensors": (_compressed, {"config_groups": {"": {"weights": {"num_bits": 4, "group_size": _GROUP}}}}),
    "NVFP4": (_nvfp4, {"quant_algo": "NVFP4"}),
    "MLX": (_mlx, {"bits": 4}),
    "MLX in 6 bits": (lambda *shape: _mlx(*shape, 6), {"bits": 6}),
}


def run(options: Namespace) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, (pack, settings) in _SCHEMES.items():
        for kind, shapes in _MATRICES.items():
            with tempfile.TemporaryDirectory(dir=WORK) as folder:
                parts = {
                    f"m{number}.{end}": one for number, shape in enumerate(shapes) for end, one in pack(*shape).items()
                }
                save_file(parts, file := Path(folder, "model.safetensors"))
                Path(folder, "config.json").write_text(json.dumps({"quantization_config": settings}))
                with file.open() as written:
                    os.fsync(written)
                figures = zip(*(_rates(file) for _ in range(options.rounds)), strict=True)
                rows.append([name, kind, *(f"{median(own) / 1e9:.2f}" for own in figures)])
    header = ["Scheme", "Matrices", "Plain reads", "Into blocks", "For a second of the processor"]
    report.table(f"GB of the file a second, medians of {options.rounds}", header, rows)


def _rates(file: Path) -> tuple[float, float, float]:
    matrices = index_folder(file.parent).values()
    tiles = cut(list(matrices), max(16 * MIB, whole_bytes(matrices))).tiles
    buffer, size_bytes = allocate(max(tile.span_bytes for tile in tiles)), file.stat().st_size
    with closing(Reader()) as reader:
        reader.read_into(tiles[0].stored, buffer.zero_())  # which loads kernels
        plain, start_s, busy_s = rates.disk_rate([file]), time.perf_counter(), time.thread_time()
        for tile in tiles:
            reader.read_into(tile.stored, buffer)
        return plain, size_bytes / (time.perf_counter() - start_s), size_bytes / (time.thread_time() - busy_s)
