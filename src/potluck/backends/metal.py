"""Apple silicon's GPU as a backend, through torch's MPS."""

import platform

import torch

from potluck.backends.accelerator import Accelerator
from potluck.units import GIB, MIB


class Metal(Accelerator):
    shares_ram = True
    slack_bytes = GIB + 128 * MIB  # for tensors of 10 MiB or more, its allocator takes heaps of 1 GiB

    def __init__(self) -> None:
        super().__init__(torch.device("mps", 0))  # its tensors report this index, and devices are compared
        self.name = "mps"
        self.driver = platform.mac_ver()[0]
        self.has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        self.warm_up()

    def free_bytes(self) -> int:
        return torch.mps.recommended_max_memory() - self.used_bytes()

    def used_bytes(self) -> int:
        """Its tensors, or if that is more, what the driver holds beyond the slack: freed buffers and heaps' holes."""
        tensor_bytes = torch.mps.current_allocated_memory()
        if torch.mps.driver_allocated_memory() > tensor_bytes + self.slack_bytes:
            self.release()  # or evicting weights would free nothing
        return max(tensor_bytes, torch.mps.driver_allocated_memory() - self.slack_bytes)

    def release(self) -> None:
        torch.mps.empty_cache()

    def synchronize(self) -> None:
        torch.mps.synchronize()
