"""Apple silicon's GPU as a backend, through torch's MPS."""

import platform

import torch

from potluck.backends.accelerator import Accelerator
from potluck.units import MIB


class Metal(Accelerator):
    shares_ram = True
    slack_bytes = 256 * MIB

    def __init__(self) -> None:
        super().__init__(torch.device("mps", 0))  # its tensors report this index, and devices are compared
        self.name = "mps"
        self.driver = platform.mac_ver()[0]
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
