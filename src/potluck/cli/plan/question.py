"""What the user asks about, checked without importing torch."""

import math
from dataclasses import dataclass

from potluck.errors import UsageError
from potluck.options import Resources
from potluck.training.options import flag
from potluck.volunteer.pacing import MOST_VOLUNTEERS

_MOST_MACHINES = 100_000


@dataclass(frozen=True)
class Description:
    """Other hardware. What is None is as on this machine, or usual. Rates are bytes a second."""

    disk_rate: float | None = None
    ram_rate: float | None = None
    cpu_gflops: float | None = None
    vram_rate: float | None = None
    pcie_rate: float | None = None
    gpu_tflops: float | None = None
    machines: int | None = None
    member_ram: int | None = None
    volunteers: int | None = None
    link: float | None = None
    ping_ms: float | None = None

    def __post_init__(self) -> None:
        limits = {"cpu_gflops": (0.01, 1e7), "gpu_tflops": (0.01, 1e5), "ping_ms": (0, 1e5)}
        for name, (least, most) in (
            limits | {"machines": (1, _MOST_MACHINES), "volunteers": (1, MOST_VOLUNTEERS)}
        ).items():
            if (value := getattr(self, name)) is not None and not (math.isfinite(value) and least <= value <= most):
                raise UsageError(f"{flag(name)} must be from {least:,g} to {int(most):,}, not {value}.")
        if self.machines and self.volunteers:
            raise UsageError("give either --machines, for a pool, or --volunteers.")


@dataclass(frozen=True)
class Question:
    model: str
    resources: Resources
    described: Description
    context: int | None
    adapter: str | None = None
    pool: str | None = None
    trust_remote_code: bool = False
