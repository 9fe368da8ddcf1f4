"""The machine around the stand-in: stated rates and RAM, and a disk whose holes are never read.

Experts that stay in RAM are allocated and multiplied as usual. But nothing writes to their pages, so the system backs
them all with its one page of zeros, and they take no memory. potluck's own accounts still hold them to `--ram`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench.counts.card import StandIn
from bench.counts.operations import counting
from potluck.memory.disk_file import DiskFile
from potluck.planner.cost import Disk, Processor
from potluck.units import GIB

# Round figures for a desktop with a card on PCIe 4.0.
CARD = {"memory_rate": 500e9, "flops": 60e12, "link_rate": 20e9, "call_s": 1e-5}
CPU = {"memory_rate": 40e9, "flops": 5e11, "link_rate": 0, "call_s": 2e-5}
DISK = Disk(3e9, 2e9)
RAM_BYTES = 64 * GIB


@contextlib.contextmanager
def machine_with(card: StandIn, weights: Path) -> Iterator[None]:
    """Within this, potluck finds the stand-in as it would a card. `weights` is a GGUF file with nothing written."""
    real_read, inode = DiskFile.read, weights.stat().st_ino

    def read(file: DiskFile, offset: int, into: Any, needed_bytes: int) -> int:
        if isinstance(into, memoryview):
            into = torch.frombuffer(into, dtype=torch.uint8)
        if os.fstat(file._file.fileno()).st_ino != inode or not _is_page_aligned(into):
            return real_read(file, offset, into, needed_bytes)
        if card.experts:
            card.experts.note_read(offset, into.data_ptr(), needed_bytes)
        return needed_bytes

    replacements = {
        "potluck.planner.machine.find_accelerators": lambda device: [card],
        "potluck.planner.machine.measure_card": lambda card, format, dtype, room_bytes, *_: Processor(
            room_bytes, **CARD
        ),
        "potluck.planner.machine.measure_cpu": lambda format, room_bytes, *_: Processor(room_bytes, **CPU),
        "potluck.planner.machine.measure_disk": lambda weights=None: DISK,
        "potluck.memory.process.available_bytes": lambda: RAM_BYTES,
        "potluck.memory.disk_file.DiskFile.read": read,
        # It is a flag to CUDA's kernel, in a subclass of tensors that cannot be made while operations are counted.
        "torch.nn.attention.bias.causal_lower_right": lambda tokens, slots: None,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(counting(card))
        yield


def _is_page_aligned(buffer: Any) -> bool:
    return isinstance(buffer, torch.Tensor) and buffer.data_ptr() % 4096 == 0 and buffer.numel() > 64 * 1024
