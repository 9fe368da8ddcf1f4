"""A member's measurements of itself and of its link."""

import contextlib
import time

from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Done, Echo, expect
from potluck.net.membership.mirror import FETCHING_BYTES, Mirror
from potluck.net.transport.link import Link
from potluck.net.transport.node import OPEN_S
from potluck.options import Resources
from potluck.planner import budget
from potluck.planner.machine import Machine
from potluck.planner.pool import Offer, offer_of
from potluck.pool.files import PoolFiles
from potluck.progress import silent
from potluck.units import KIB

_SAMPLE_BYTES = 256 * KIB


def measure(dialer: Dialer, mirror: Mirror, resources: Resources) -> Offer:
    """This machine's offer. A budget too small for the model is refused; one that passes can page any layer."""
    machine = Machine(resources)
    quant = mirror.description.quant
    files = PoolFiles(mirror, range(0), silent)
    files.layers = range(len(files.meta.layers))
    files.fetch()
    files.compile(quant)
    info = files.info(quant)
    machine.check(info, budget.working_bytes(info, budget.least_tile_bytes(info)) + FETCHING_BYTES)
    hardware = machine.hardware(info)
    return offer_of(info, hardware, FETCHING_BYTES, mirror.capacity_bytes(), *_measure_link(dialer))


def _measure_link(dialer: Dialer) -> tuple[float, float]:
    """The round trip to the host, and the rate towards it."""
    with contextlib.closing(Link(dialer.open("files"))) as link:

        def seconds(size_bytes: int) -> float:
            start = time.perf_counter()
            link.send(Echo(), bytes(size_bytes))
            expect(link.inbox.get(OPEN_S + size_bytes / KIB).message, Done)
            return time.perf_counter() - start

        round_trip_s = min(seconds(0) for _ in range(4))
        sending_s = min(seconds(_SAMPLE_BYTES) for _ in range(3))  # TCP starts slowly
    return round_trip_s, _SAMPLE_BYTES / max(sending_s - round_trip_s, 1e-4)
