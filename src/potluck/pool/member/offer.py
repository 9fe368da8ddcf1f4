"""A member's measurements of itself and of its link."""

import contextlib
import time

from potluck.loading.machine import Machine
from potluck.net.link import Link
from potluck.net.node import OPEN_S
from potluck.planner import budget
from potluck.planner.measure import measure_spilling
from potluck.planner.pool import Offer
from potluck.pool.contact import Contact
from potluck.pool.files import PoolFiles
from potluck.pool.messages import Done, Echo, expect
from potluck.pool.mirror import FETCHING_BYTES, Mirror
from potluck.progress import silent
from potluck.resources import Resources
from potluck.units import KIB

_SAMPLE_BYTES = 256 * KIB
_USUAL_DISK_RATE = 5e8


def measure(contact: Contact, mirror: Mirror, resources: Resources) -> Offer:
    """This refuses a budget that is too small for the model. One that passes can page all of its layers."""
    machine, quant = Machine(resources), mirror.description.quant
    mirror.fetch_settings(False, silent)
    files = PoolFiles(mirror, range(0), silent)
    files.layers = range(len(files.skeleton.layers))
    files.fetch()
    files.compile(quant)
    shape = files.shape(quant)
    machine.check(shape, budget.working_bytes(shape, budget.least_tile_bytes(shape)) + FETCHING_BYTES)
    rooms = []
    for one in machine.processors(files.formats[0]):
        tile_bytes = budget.choose_tile_bytes(shape, one.room_bytes, machine.has_cards)
        room_bytes = one.room_bytes - budget.pass_bytes(shape, tile_bytes, budget.LEAST_PASS_TOKENS) - FETCHING_BYTES
        rooms.append((max(0, room_bytes), one.memory_rate))
    return Offer(tuple(rooms), measure_spilling() or _USUAL_DISK_RATE, mirror.room_bytes(), *_measure_link(contact))


def _measure_link(contact: Contact) -> tuple[float, float]:
    """The round trip to the host, and the rate towards it."""
    with contextlib.closing(Link(contact.open("files"))) as link:

        def seconds(size_bytes: int) -> float:
            start = time.perf_counter()
            link.send(Echo(), bytes(size_bytes))
            expect(link.inbox.get(OPEN_S + size_bytes / KIB).message, Done)
            return time.perf_counter() - start

        round_trip_s = min(seconds(0) for _ in range(4))
        sending_s = min(seconds(_SAMPLE_BYTES) for _ in range(3))  # TCP starts slowly
    return round_trip_s, _SAMPLE_BYTES / max(sending_s - round_trip_s, 1e-4)
