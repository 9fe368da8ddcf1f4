"""Finding the accelerators that a user asked for, or saying why they cannot be used."""

import contextlib
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda.backend import Cuda
from potluck.backends.metal import Metal
from potluck.errors import UsageError, first_line
from potluck.units import GIB

_REINSTALL = "Install a build of torch that suits it from pytorch.org/get-started."
_LEAST_AMD_BYTES = 5 * GIB  # a processor's own graphics usually have less, and are no faster than it is


def find_accelerators(device: str) -> list[Accelerator]:
    """The accelerators that `Resources.device` names. With "auto", an unusable card is a warning, not an error."""
    if device == "cpu":
        return []
    if device in ("mps", "auto") and torch.backends.mps.is_available():
        return [Metal()]
    if device == "mps":
        raise UsageError("--device mps needs a Mac with Apple silicon, and torch finds none. Use --device cpu.")
    if device in ("auto", "cuda"):
        indices = list(range(torch.cuda.device_count() if torch.cuda.is_available() else 0)) or [0]
    else:
        indices = [int(name.removeprefix("cuda:")) for name in device.split(",")]
    cards: list[Accelerator] = []
    for index in indices:
        try:
            cards.append(_open_card(index))
        except UsageError as error:
            if device != "auto":
                raise
            if torch.cuda.is_available() or _has_nvidia_card() or _has_amd_card():
                warnings.warn(f"{error} Going on without it.", stacklevel=2)
    return cards


def torch_build() -> str:
    if torch.version.hip:
        return f"for ROCm {torch.version.hip}"
    return f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"


def nvidia_driver() -> str | None:
    """The version of NVIDIA's driver, if it answers."""
    found = re.match(r"\d+(\.\d+)+", _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader"))
    return found[0] if found else None


def _open_card(index: int) -> Cuda:
    if not torch.cuda.is_available():
        raise UsageError(_why_no_card())
    if index >= torch.cuda.device_count():
        raise UsageError(f"there is no cuda:{index}: the last card is cuda:{torch.cuda.device_count() - 1}.")
    try:
        return Cuda(index)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        advice = _REINSTALL
        if "out of memory" in str(error) or "busy" in str(error):
            advice = "Close the programs that are using it."
        elif "driver" in str(error) or "unsupported toolchain" in str(error):
            advice = "Update the driver, or install a build of torch for an older CUDA."
        raise UsageError(f"torch {torch.__version__} cannot use cuda:{index}: {first_line(error)}. {advice}") from error


def _why_no_card() -> str:
    name, has_nvidia, has_amd = f"torch {torch.__version__}", _has_nvidia_card(), _has_amd_card()
    if has_nvidia and torch.version.cuda:
        driver = f"the driver ({version})" if (version := nvidia_driver()) else "the driver"
        return (
            f"there is an NVIDIA card, but {name} cannot start it. Check CUDA_VISIBLE_DEVICES, and update {driver} "
            f"to one for CUDA {torch.version.cuda} or install a build of torch for an older CUDA."
        )
    if has_amd and torch.version.hip:
        return (
            f"there is an AMD card, but {name} cannot start it. Check HIP_VISIBLE_DEVICES, that ROCm supports the "
            "card, and that you are in the groups render and video."
        )
    if has_nvidia:
        return f"there is an NVIDIA card, but {name} was built without CUDA. {_REINSTALL}"
    if has_amd:
        return f"there is an AMD card, but {name} was built without ROCm. {_REINSTALL}"
    return "this machine has no NVIDIA card or AMD card that potluck can find. Install its driver, or use --device cpu."


def _has_nvidia_card() -> bool:
    return any(Path("/proc/driver/nvidia/gpus").glob("*")) or "GPU " in _nvidia_smi("-L")


def _has_amd_card(root: Path = Path("/")) -> bool:
    """On Linux. A container sees its host's cards in /sys, but has ROCm's device only if it was given them."""
    with contextlib.suppress(OSError, ValueError):
        sizes = root.glob("sys/class/drm/card*/device/mem_info_vram_total")
        return (root / "dev/kfd").exists() and any(int(size.read_bytes()) >= _LEAST_AMD_BYTES for size in sizes)
    return False


def _nvidia_smi(*arguments: str) -> str:
    if tool := shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run([tool, *arguments], capture_output=True, timeout=10).stdout.decode(errors="replace")
    return ""
