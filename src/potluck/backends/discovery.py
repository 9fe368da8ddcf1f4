"""Finding the accelerators that a user asked for, or saying why they cannot be used."""

import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda.backend import Cuda
from potluck.backends.metal import Metal
from potluck.errors import UsageError, first_line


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
            if torch.cuda.is_available() or _has_nvidia_card():
                warnings.warn(f"{error} Going on without it.", stacklevel=2)
    return cards


def _open_card(index: int) -> Cuda:
    reinstall = "Install a build of torch that suits it from pytorch.org/get-started."
    if not torch.cuda.is_available():
        if not _has_nvidia_card():
            raise UsageError("this machine has no NVIDIA card that potluck can find. Use --device cpu.")
        if not torch.version.cuda:
            raise UsageError(
                f"there is an NVIDIA card, but torch {torch.__version__} was built without CUDA. {reinstall}"
            )
        raise UsageError(
            f"there is an NVIDIA card, but torch {torch.__version__} cannot start it. Check CUDA_VISIBLE_DEVICES, and "
            f"update the driver to one for CUDA {torch.version.cuda} or install a build of torch for an older CUDA."
        )
    if index >= torch.cuda.device_count():
        raise UsageError(f"there is no cuda:{index}: the last card is cuda:{torch.cuda.device_count() - 1}.")
    try:
        return Cuda(index)
    except RuntimeError as error:
        advice = "Close the programs that are using it." if "out of memory" in str(error) else reinstall
        raise UsageError(f"torch {torch.__version__} cannot use cuda:{index}: {first_line(error)}. {advice}") from error


def _has_nvidia_card() -> bool:
    if any(Path("/proc/driver/nvidia/gpus").glob("*")):
        return True
    if not (tool := shutil.which("nvidia-smi")):
        return False
    try:
        return b"GPU " in subprocess.run([tool, "-L"], capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
