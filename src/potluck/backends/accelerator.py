"""A backend that works beside the CPU: it has its own memory, and runs what is queued for it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from potluck.backends.backend import Backend
from potluck.backends.generic.attention import BlockAttention
from potluck.backends.generic.matmul import KernelMatmul, Matmul
from potluck.backends.verdicts import Trial, Verdict, judge
from potluck.errors import BudgetError

Mark = Any  # an event: a point in a stream's work, which others can wait for


class Accelerator(Backend):
    """A device with a copy stream beside its compute stream. In this base class copies are synchronous."""

    shares_ram = False
    is_amd = False
    slice_values = 1 << 25  # enough to hide the cost of launches
    runtime_bytes = 0  # of its memory that a process takes before its first tensor
    slack_bytes = 0  # that its allocator and libraries take beyond what tensors add up to
    multiprocessors = 1  # how many programs of a kernel it takes to keep the device busy
    driver = ""  # its version
    obstacle: str | None = None  # why it has no kernels, if others of its kind do, and the cure

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.verdicts: dict[str, Verdict] = {}  # on the fast paths that have been asked for
        self.block_attention = BlockAttention(lambda path, make_trial: self.trusts(path, make_trial))

    @property
    def identity(self) -> str:
        """All that a measurement or a verdict depends on: the device, its libraries and potluck's kernels."""
        return repr((self.name, self.driver, torch.__version__, self.kernels.digest if self.kernels else None))

    def trusts(self, path: str, make_trial: Callable[[], Trial]) -> bool:
        """Whether a fast path is right, and no slower than the plain one. It is tried once, and the verdict cached."""
        if path not in self.verdicts:
            self.record(path, judge(self, path, make_trial))
        return self.verdicts[path].outcome == "passed"

    def record(self, path: str, verdict: Verdict) -> None:
        self.verdicts[path] = verdict
        if verdict.is_fault:
            message = f"potluck's {path} failed its check on {self.name} ({verdict.detail}), so it is not used."
            warnings.warn(f"{message} Please report the output of `potluck doctor --check`.", stacklevel=2)

    def matmul(
        self,
        x: torch.Tensor,
        rows: int,
        columns: int,
        transposed: bool = False,
        onto: torch.Tensor | None = None,
        exact: bool = False,
    ) -> Matmul:
        if self.kernels:
            return KernelMatmul(self.kernels.matmul, x, rows, columns, transposed, onto)
        return Matmul(x, rows, columns, transposed, onto)

    def scaled_mm(self, one: torch.Tensor, other: torch.Tensor, scale: float) -> torch.Tensor:
        return one.new_empty(len(one), other.shape[1]).addmm_(one, other, beta=0, alpha=scale)  # one launch

    def squared_norms(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return torch.stack(torch._foreach_norm(tensors)).square_().unbind()

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
        """Queue a Triton kernel. Every launch goes through here."""
        kernel[tuple(grid)](*arguments, **constants)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A cheaper way to queue `work` again on the same memory. It is not run now.

        It must have run before, and must not wait, upload or keep anything that it allocates.
        """
        return work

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
        """Pinned RAM, which the device can read and write by itself."""
        return torch.empty(size_bytes, dtype=torch.uint8)

    def upload(self, source: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
        """Queue a small copy to the device among the computation, with no wait. `source` may be changed at once."""
        return source.to(self.device, copy=True) if target is None else target.copy_(source)

    def download(self, source: torch.Tensor, staging: torch.Tensor) -> None:
        """Queue a copy into pinned RAM among the computation. It has ended once a later `mark_compute` has."""
        staging.copy_(source)

    def copy(self, source: torch.Tensor, target: torch.Tensor, after: Mark) -> Mark:
        """Queue a copy from pinned RAM on the copy stream, to start once computation has passed `after`."""
        target.copy_(source)

    def mark_compute(self) -> Mark:
        return None

    def compute_waits(self, mark: Mark) -> None:
        """Hold back computation that is queued from now on, until a copy has ended."""

    def host_waits(self, mark: Mark) -> None:
        """Block until the device has passed a mark."""

    def has_passed(self, mark: Mark) -> bool:
        """Whether `host_waits` would return at once."""
        return True


@contextmanager
def explaining_full(cards: Iterable[Accelerator]) -> Iterator[None]:
    """Inside, a card that runs out of memory raises a BudgetError."""
    try:
        yield
    except RuntimeError as error:
        if any(card.is_full(error) for card in cards):
            raise BudgetError(
                "the card ran out of memory. Close other programs that use it, or lower --vram."
            ) from error
        raise
