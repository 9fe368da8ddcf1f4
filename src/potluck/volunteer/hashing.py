"""Naming a file by its contents, so that each chunk can be checked as it comes from a stranger."""

import hashlib
from pathlib import Path

from potluck.units import MIB
from potluck.updates.flat_params import Pieces

CHUNK_BYTES, DIGEST_BYTES = 4 * MIB, 32


def digests_of(path: Path) -> bytes:
    """The SHA-256 of each chunk, one after another."""
    size_bytes = path.stat().st_size
    with Pieces(path) as file:
        return b"".join(
            hashlib.sha256(file.read_bytes(start, min(CHUNK_BYTES, size_bytes - start)).numpy().data).digest()
            for start in range(0, size_bytes, CHUNK_BYTES)
        )


def name_of(digests: bytes | bytearray) -> str:
    return hashlib.sha256(digests).hexdigest()[:32]
