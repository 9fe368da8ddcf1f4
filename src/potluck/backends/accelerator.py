"""Finding accelerators, and the few operations that differ between them."""

import shutil
import subprocess
import warnings
from pathlib import Path
from typing import Any

import torch

from potluck.errors import UsageError, first_line
from potluck.units import MIB

Mark = Any  # an event: a point in a stream's work, which others can wait for


class Accelerator:
    """A device with a copy stream beside its compute stream. In this base class copies are synchronous."""

    shares_ram = False
    runtime_bytes = 0  # of its memory that a process takes before its first tensor
    slack_bytes = 0  # that its allocator and libraries take beyond what tensors add up to

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = str(device)
        self.has_bf16 = True

    def free_bytes(self) -> int:
        raise NotImplementedError

    def used_bytes(self) -> int:
        return 0

    def limit(self, size_bytes: int | None) -> None:
        """Make allocations past `size_bytes` fail, if the device can; None lifts the limit."""

    def release(self) -> None:
        """Give unused memory back to the driver."""

    def synchronize(self) -> None:
        """Wait for both streams."""

    def is_full(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED"))

    def warm_up(self) -> None:
        """Load the device's libraries, so that their RAM counts before the budget is spent. Fails on a bad one."""
        x = torch.ones(1, 1, 64, 64, device=self.device, dtype=torch.bfloat16 if self.has_bf16 else torch.float16)
        torch.nn.functional.scaled_dot_product_attention(x @ x, x, x).sum().item()

    def staging(self, size_bytes: int) -> torch.Tensor:
        """Pinned RAM, which the copy stream can read by itself."""
        return torch.empty(size_bytes, dtype=torch.uint8)

    def copy(self, source: torch.Tensor, target: torch.Tensor, after: Mark) -> Mark:
        """Queue a copy to the device, to start once computation has passed `after`, and mark its end."""
        target.copy_(source)

    def mark_compute(self) -> Mark:
        return None

    def compute_waits(self, mark: Mark) -> None:
        """Hold back computation that is queued from now on, until a copy has ended."""

    def host_waits(self, mark: Mark) -> None:
        """Block until a copy has ended."""


class Cuda(Accelerator):
    runtime_bytes = 400 * MIB  # an allowance for the CUDA context, which the driver does not report by process
    slack_bytes = 160 * MIB

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self.name = f"{self.device} ({torch.cuda.get_device_name(index)})"
        self.has_bf16 = bool(torch.version.hip) or torch.cuda.get_device_capability(index) >= (8, 0)
        self.warm_up()
        self._copies = torch.cuda.Stream(self.device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def limit(self, size_bytes: int | None) -> None:
        share = 1.0 if size_bytes is None else size_bytes / torch.cuda.mem_get_info(self.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), self.device)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def staging(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def copy(self, source: torch.Tensor, target: torch.Tensor, after: Mark) -> Mark:
        self._copies.wait_event(after)
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        return self._copies.record_event()

    def mark_compute(self) -> Mark:
        return torch.cuda.current_stream(self.device).record_event()

    def compute_waits(self, mark: Mark) -> None:
        torch.cuda.current_stream(self.device).wait_event(mark)

    def host_waits(self, mark: Mark) -> None:
        mark.synchronize()


class Mps(Accelerator):
    shares_ram = True
    slack_bytes = 256 * MIB

    def __init__(self) -> None:
        super().__init__(torch.device("mps"))
        self.has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        self.warm_up()

    def free_bytes(self) -> int:
        return torch.mps.recommended_max_memory() - self.used_bytes()

    def used_bytes(self) -> int:
        return torch.mps.current_allocated_memory()  # the driver's figure does not fall when weights are evicted

    def release(self) -> None:
        torch.mps.empty_cache()

    def synchronize(self) -> None:
        torch.mps.synchronize()


def find_accelerators(device: str) -> list[Accelerator]:
    """The accelerators that `Resources.device` names. With "auto", an unusable card is a warning, not an error."""
    if device == "cpu":
        return []
    if device in ("mps", "auto") and torch.backends.mps.is_available():
        return [Mps()]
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
