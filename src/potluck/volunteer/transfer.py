"""Files over a link, in small parts, so that many transfers at once take little memory."""

import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from potluck.net.membership.messages import expect
from potluck.net.transport.link import Inbox, Link
from potluck.net.transport.message import ProtocolError
from potluck.net.transport.stream import Stream
from potluck.units import KIB
from potluck.updates.flat_params import Pieces
from potluck.volunteer.messages import Part

PART_BYTES = 64 * KIB
PART_S = 60.0  # the longest wait for one, once they have begun


def open_link(stream: Stream) -> Link:
    return Link(stream, Inbox(PART_BYTES), PART_BYTES)


def send_file(
    link: Link, path: Path, offset: int = 0, deflate_all: bool = False, count: Callable[[int], None] = lambda _: None
) -> int:
    """Return the bytes sent. The first part is always deflated, as a header is much of a small update."""
    sent = 0
    with Pieces(path) as file:
        for start in range(offset, file.size_bytes, PART_BYTES):
            data = file.read_bytes(start, min(PART_BYTES, file.size_bytes - start)).numpy().tobytes()
            packed = zlib.compress(data) if deflate_all or not start else data
            link.send(Part(deflated=len(packed) < len(data)), payload := min(data, packed, key=len))
            sent += len(payload)
            count(len(payload))
    return sent


def receive_parts(link: Link, size_bytes: int, first_s: float | None = PART_S) -> Iterator[tuple[bytes, int]]:
    """Each part, with its size as it was sent."""
    while size_bytes:
        envelope, first_s, wanted = link.inbox.get(first_s), PART_S, min(PART_BYTES, size_bytes)
        data = bytes(envelope.payload)
        try:
            data = (
                zlib.decompressobj().decompress(data, wanted + 1) if expect(envelope.message, Part).deflated else data
            )
        except zlib.error as error:
            raise ProtocolError("it sent a malformed part") from error
        if len(data) != wanted:
            raise ProtocolError("it sent a part of the wrong size")
        size_bytes -= wanted
        yield data, len(envelope.payload)


def receive_file(link: Link, path: Path, size_bytes: int) -> int:
    """Return the bytes received."""
    received, offset = 0, 0
    with Pieces(path, size_bytes) as file:
        for data, sent in receive_parts(link, size_bytes):
            file.write_bytes(offset, data)
            received, offset = received + sent, offset + len(data)
    return received


def allow_many_files() -> None:
    """Each volunteer takes a few descriptors."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10240, hard if hard > 0 else 10240)), hard))
