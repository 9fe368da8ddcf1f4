"""The host's disk: what it keeps, and the most that it holds at once. Arithmetic only."""

from dataclasses import dataclass

from potluck.units import GIB, MIB
from potluck.updates.flat_params import Sizes
from potluck.updates.narrow_params import narrow_bytes
from potluck.updates.update_file import coded_bytes, header_bytes
from potluck.volunteer.messages import KEPT_GENERATIONS
from potluck.volunteer.pacing import SNAPSHOT_EVERY
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.update_filter import MOST_LATE

_LARGE_BYTES = GIB  # of a base
_WHOLE_ROUNDS = 2
_LEAST_ROOM_UPDATES, _LEAST_ROOM_BYTES = 14, 256 * MIB  # twelve home links fill 200 Mbit/s


def is_large(sizes: Sizes) -> bool:
    """Whether the host keeps no more than it must: one snapshot, the merged updates since, and one `latest`."""
    return 4 * sum(sizes.values()) > _LARGE_BYTES


def update_bytes(moving: Sizes, bits: int = UP_BITS) -> int:
    """The most that an update's file takes."""
    return coded_bytes(moving, bits) + header_bytes(moving)


def room_bytes(moving: Sizes) -> int:
    """The disk for updates that are arriving or waiting, however large the crowd."""
    return max(_LEAST_ROOM_UPDATES * update_bytes(moving), _LEAST_ROOM_BYTES)


@dataclass(frozen=True)
class Footprint:
    """The sizes from which the host's disk follows."""

    sizes: Sizes
    moving: Sizes
    model_bytes: int  # of the files that the run starts from
    latest_bytes: int
    result_bytes: int
    masters_bytes: int  # of the weights that the held-out gradient is measured on
    spill_bytes: int  # of that gradient, and of its activations, where they do not fit in memory
    fragments: int = 1


def disk_bytes(footprint: Footprint, volunteers: int) -> int:
    """The host's peak, without its data. A round's stages come one after another, so only the largest counts."""
    moving, latest, masters = footprint.moving, footprint.latest_bytes, footprint.masters_bytes
    base, byte_each = 4 * sum(footprint.sizes.values()), narrow_bytes(moving, ".i8")
    waiting = (MOST_LATE + 1) * volunteers * update_bytes(moving)
    running_sum = narrow_bytes(moving, ".i16") if waiting > room_bytes(moving) // 2 else 0
    always = footprint.model_bytes + latest + 3 * byte_each  # the momentum, the error and the held-out gradient
    folding, stepping = 2 * running_sum, running_sum + 2 * byte_each
    measuring = footprint.spill_bytes + max(0, masters - byte_each)  # the weights go before the gradient is written
    if is_large(footprint.sizes):
        merged = SNAPSHOT_EVERY * update_bytes(moving, DOWN_BITS)
        bases = base + max(measuring, base + max(folding, stepping, running_sum + latest, masters))
    else:
        merged = KEPT_GENERATIONS * update_bytes(moving, DOWN_BITS)
        bases = latest + 3 * base + max(measuring, base, folding, stepping)
    if footprint.fragments > 1:  # the last rounds carry the whole model
        merged += _WHOLE_ROUNDS * update_bytes(moving, DOWN_BITS)
    ending = base + masters + footprint.result_bytes
    return always + max(min(waiting, room_bytes(moving)) + merged + bases, ending)
