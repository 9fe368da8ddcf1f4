"""The prefix cache's key: everything but the tokens that the values in a KV cache depend on."""

import hashlib
import inspect
import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from potluck.checkpoint.adapter import CONFIG_FILE, WEIGHTS_FILE
from potluck.inference.prefix_disk.file import VERSION
from potluck.model.files import ModelFiles
from potluck.model.stage import LocalStage

_COMPUTING_CODE = ("formats.py", "backends/**/*.py", "checkpoint/**/*.py", "memory/*.py", "model/**/*.py")


def weights_key(files: ModelFiles, quant: str | None) -> str:
    """Take it before the weights are read, so that a file which is replaced meanwhile cannot pass for the old one."""
    paths = list(files.checkpoint.weight_files().values())
    if files.adapter:
        paths += [files.adapter.folder / name for name in (CONFIG_FILE, WEIGHTS_FILE)]
    if files.meta.model.is_custom_code():
        paths += Path(inspect.getfile(type(files.meta.model))).parent.glob("*.py")
    stamps = sorted(map(_stamp, paths))
    return json.dumps([stamps, files.fingerprint(), quant, files.meta.config.to_json_string(use_diff=False)])


def pipeline_key(weights: str, stages: Sequence[LocalStage]) -> str:
    """The key of those weights as these stages compute them, with this code."""
    processors = [
        (list(stage.layers), stage.weights.backend.name, str(stage.weights.dtype), stage.fused is not None)
        for stage in stages
    ]
    machine = platform.machine(), torch.backends.cpu.get_cpu_capability()
    code = VERSION, _source_digest(), version("potluck"), version("transformers"), torch.__version__
    return hashlib.sha256(json.dumps([weights, processors, machine, code]).encode()).hexdigest()


def with_rope(key: str, switch: int | None, length: int) -> str:
    """Longrope gives every position other frequencies once a text's `length` is past its switch."""
    return f"{key} long" if switch and length > switch else key


def _stamp(path: Path) -> tuple[str, int, int, int]:
    """The time of the last change cannot be set back, unlike that of the last write."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _source_digest() -> str:
    """A checkout's code changes while its version does not."""
    hashed, package = hashlib.sha256(), Path(__file__).parents[2]
    for path in sorted(path for pattern in _COMPUTING_CODE for path in package.glob(pattern)):
        hashed.update(path.read_bytes())
    return hashed.hexdigest()
