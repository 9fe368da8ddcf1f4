"""potluck's Triton kernels for one card, in groups."""

from functools import cached_property
from pathlib import Path

import triton

from potluck import formats
from potluck.backends.accelerator import Accelerator
from potluck.backends.cuda.attention import AttentionKernels
from potluck.backends.cuda.layer import LayerKernels
from potluck.backends.cuda.matmul import MatmulKernels
from potluck.backends.cuda.sampling import SamplingKernels
from potluck.backends.cuda.train import TrainKernels
from potluck.cache import digest


class Kernels:
    def __init__(self, card: Accelerator) -> None:
        self._card = card
        self.matmul = MatmulKernels(card)
        self.attention = AttentionKernels(card)
        self.layer = LayerKernels(card)
        self.sampling = SamplingKernels(card)
        self.train = TrainKernels(card)

    @cached_property
    def digest(self) -> str:
        """A digest of their source and their compiler's version."""
        paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(formats.__file__)]
        return digest(repr(([path.read_text(encoding="utf-8") for path in paths], triton.__version__)))
