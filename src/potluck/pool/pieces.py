"""What training sends: activations, and parts of a file of state. Both sides know which parts, in what order."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from potluck.errors import PotluckError
from potluck.memory.disk_file import DiskFile
from potluck.net.membership.messages import Piece, expect
from potluck.net.transport.link import Envelope, payload_of
from potluck.planner.train_memory import Chunking
from potluck.units import MIB

PIECE_BYTES = MIB // 2
Extents = Sequence[tuple[int, int]]  # offsets and sizes


def group_tokens(chunking: Chunking, free_bytes: int, width: int) -> int:
    """The size of an accumulation group: the most tokens in flight. One machine may hold the activations of all."""
    return min(chunking.sweep_tokens, max(chunking.micro_tokens, free_bytes // 16 // (4 * width)))


def messages_bytes(tokens: int, width: int) -> int:
    """The size of an inbox that never fills, so that two members cannot deadlock."""
    return 2 * tokens * (4 * width + 512) + 2 * PIECE_BYTES


def cut(extents: Extents) -> Iterator[tuple[int, int]]:
    for offset, size_bytes in extents:
        for start in range(0, size_bytes, PIECE_BYTES):
            yield offset + start, min(PIECE_BYTES, size_bytes - start)


def read_state(path: Path, extents: Extents) -> Iterator[memoryview]:
    """The payload of each piece. They share one buffer."""
    buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8)
    with path.open("rb", buffering=0) as raw:
        file = DiskFile(raw, direct=False)
        for offset, size_bytes in cut(extents):
            count = file.read(offset, buffer[:size_bytes], size_bytes)
            file.forget(offset, size_bytes)
            if count < size_bytes or (payload := payload_of(buffer[:size_bytes].view(torch.float32))) is None:
                raise PotluckError("the training state is damaged or not finite. Start again, with a lower --lr.")
            yield payload


def values_of(envelope: Envelope, size_bytes: int) -> torch.Tensor:
    expect(envelope.message, Piece)
    return envelope.tensor(size_bytes // 4)
