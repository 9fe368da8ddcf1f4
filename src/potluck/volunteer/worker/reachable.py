"""What a volunteer with an open port does for the others: it seeds files, and merges for groups."""

import shutil
from pathlib import Path

from potluck.net.membership.joining import Guest
from potluck.net.membership.messages import Hello, Refusal
from potluck.net.transport.message import Message
from potluck.net.transport.stream import Stream
from potluck.progress import Reporter
from potluck.training.staging import free_bytes
from potluck.updates.flat_params import Sizes
from potluck.updates.update_file import coded_bytes
from potluck.volunteer.groups.messages import Duty
from potluck.volunteer.pacing import HOME_UP_RATE, MOST_MEMBERS
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.worker.fetcher import Fetcher
from potluck.volunteer.worker.group_merger import GroupMerger
from potluck.volunteer.worker.seeder import Seeder

_OWN_FILES = 3  # a sum and its openings, in updates


def serve_others(guest: Guest, fetcher: Fetcher, moving: Sizes, needed_bytes: int, reporter: Reporter) -> GroupMerger:
    """Begin, once it has caught up. `needed_bytes` is the disk that its own training has yet to take."""
    connection, folder = fetcher.connection, fetcher.store.folder.parent / "groups"
    seeder = Seeder(fetcher, coded_bytes(moving, DOWN_BITS), guest.joining.up_rate or HOME_UP_RATE)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    merger = GroupMerger(folder, moving, _room(folder, needed_bytes, moving), reporter.note)

    def handle(stream: Stream, first: Message) -> None:
        if isinstance(first, Duty) and stream.peer == connection.dialer.invite.identity:
            if guest.shift.is_over:
                stream.end_with(Refusal(reason="it is about to rest"))
            else:
                merger.serve_host(stream)
        elif isinstance(first, Hello) and first.purpose == "deliver":
            merger.serve_member(stream)
        else:
            seeder.handle(stream, first)

    guest.shift.finish_first(merger.is_on_duty)
    connection.dialer.node.serve(handle)
    connection.seed(merger.room)
    return merger


def _room(folder: Path, needed_bytes: int, moving: Sizes) -> int:
    """The members whose updates fit in half of the disk that is spare."""
    spare_bytes = free_bytes(folder) - max(0, needed_bytes)
    return max(0, min(MOST_MEMBERS, spare_bytes // 2 // coded_bytes(moving, UP_BITS) - _OWN_FILES))
