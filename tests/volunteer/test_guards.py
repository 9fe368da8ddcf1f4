"""What a volunteer refuses: from its host, from other volunteers, and to do without its owner's consent."""

import contextlib
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from bowls import SIZES, TOTAL, write_slice
from potluck.errors import PotluckError
from potluck.net.membership.messages import Done, Hello
from potluck.net.membership.schedule import Schedule
from potluck.net.membership.shift import Shift
from potluck.net.transport.message import LinkError, ProtocolError
from potluck.net.transport.stream import Pulse, Stream
from potluck.options import Resources
from potluck.progress import Reporter
from potluck.training.options import Options
from potluck.volunteer.groups.leaves import Leaves, root_of
from potluck.volunteer.groups.messages import Cut, Duty, Seat
from potluck.volunteer.groups.summing import listing_of
from potluck.volunteer.messages import Assignment, Brief, Delivery, Part
from potluck.volunteer.slices import Slice
from potluck.volunteer.store import Store
from potluck.volunteer.transfer import open_link, receive_file, send_file
from potluck.volunteer.worker.inner_loop import InnerLoop
from potluck.volunteer.worker.reachable import serve_others
from potluck.volunteer.worker.start import volunteer
from potluck.volunteer.worker.strength import Share

BRIEF = Brief(
    options=Options(),
    lr=1.0,
    untied=(),
    layout="a",
    **dict.fromkeys(("longest", "batch_size", "step_tokens", "steps", "warmup_steps"), 2),
    **dict.fromkeys(("download_bytes", "disk_bytes", "daily_up_bytes", "daily_down_bytes"), 0),
)


@pytest.fixture
def streams():
    """Makes the two ends of a stream from a peer."""
    with contextlib.ExitStack() as cleanup:
        yield lambda peer="aa": [
            cleanup.enter_context(contextlib.closing(Stream(end, peer, Pulse()))) for end in socket.socketpair()
        ]


@pytest.mark.parametrize(
    ("change", "tokens", "message"),
    [
        ({"examples": 3}, [1, 2], "too much data"),
        ({"tokens": 5}, [1, 2], "too much data"),
        ({"slice": Slice(0, 1)}, [1, 2], "has dealt a slice"),
        ({}, [1, 10], "does not fit the model"),
    ],
)
def test_a_task_that_is_not_what_was_agreed_is_refused(streams, tmp_path, change, tokens, message):
    own, host = map(open_link, streams())
    sizes = {"round": 0, "first": 0, "steps": 1, "stride": 1, "ahead": 1, "examples": 2, "tokens": 4}
    host.send(Assignment(id="a", **sizes | change))
    for values in (np.array([2, 4], "<u8"), np.array(2 * tokens, "<u4") | 1 << 31):
        host.send(Part(), values.tobytes())
    connection = mock.MagicMock(persist=lambda attempt: attempt(), news=SimpleNamespace(called=0))
    connection.asking.side_effect = [contextlib.nullcontext(own)]
    sessions = mock.MagicMock(vocabulary=10, units=SimpleNamespace(sizes=(1, 1)))
    fetcher = mock.MagicMock(connection=connection, version=0)
    with pytest.raises(PotluckError, match=message):
        InnerLoop(fetcher, sessions, Share(), BRIEF, tmp_path, print, Shift(Schedule())).run()


@pytest.mark.parametrize(("part", "payload"), [(Part(), b"abc"), (Part(), b"abcde"), (Part(deflated=True), b"abcd")])
def test_a_part_of_a_file_must_be_what_is_awaited(streams, tmp_path, part, payload):
    own, other = map(open_link, streams())
    other.send(part, payload)
    other.close()
    with pytest.raises(ProtocolError):
        receive_file(own, tmp_path / "file", 4)


@pytest.fixture
def dial(streams, tmp_path):
    """Opens a stream to a reachable volunteer, and gives it if that says Done."""
    connection = mock.Mock()
    connection.dialer.invite = SimpleNamespace(identity="host", secret="ab")
    fetcher = SimpleNamespace(connection=connection, store=Store(tmp_path / "store"))
    guest = SimpleNamespace(joining=SimpleNamespace(up_rate=None), shift=Shift(Schedule()))
    serve_others(guest, fetcher, SIZES, 0, Reporter())
    (handle,) = connection.dialer.node.serve.call_args.args

    def serve(stream, first):
        with contextlib.closing(stream), contextlib.suppress(LinkError):
            handle(stream, first)

    def dial(peer, first):
        near, far = streams(peer)
        threading.Thread(target=serve, args=[far, first], daemon=True).start()
        with contextlib.suppress(LinkError):
            return open_link(near) if near.receive_first(30) == Done() else None

    return dial


def test_files_are_only_for_those_with_the_invite_and_duties_only_from_the_host(dial):
    assert [bool(dial("aa", Hello(purpose="blob", secret=secret))) for secret in ("ab", "cd")] == [True, False]
    assert [bool(dial(peer, Duty())) for peer in ("aa", "host")] == [False, True]


@pytest.mark.parametrize(("peer", "times_larger", "is_taken"), [("aa", 1, True), ("bb", 1, False), ("aa", 9, False)])
def test_a_merger_takes_only_the_update_that_the_host_announced(dial, tmp_path, peer, times_larger, is_taken):
    write_slice(path := tmp_path / "update", torch.ones(TOTAL), base="ba")
    host = dial("host", Duty())
    host.send(Cut(sizes=tuple(SIZES.values())))
    host.send(Seat(task="a", peer="aa", base="ba", root=root_of(listing_of(path, Leaves(SIZES), "ba"))))
    member = dial(peer, Hello(purpose="deliver", secret="ab"))
    member.send(Delivery(task="a", steps=1, version=0, loss=0.0, size_bytes=times_larger * path.stat().st_size))
    assert (member.inbox.get(30).message == Done()) == is_taken
    if is_taken:
        send_file(member, path)
        assert member.inbox.get(30).message == Done()


def test_its_owner_is_asked_once_for_each_run_and_may_say_no(tmp_path):
    def is_asked(host, answer):
        guest = mock.Mock(folder=tmp_path, addresses=())
        guest.joining = SimpleNamespace(quant=None, share=1)
        guest.dialer.invite.identity, guest.dialer.ask.return_value = host, (mock.Mock(), BRIEF)
        guest.open_mirror.side_effect, agrees = InterruptedError, mock.Mock(return_value=answer)
        with pytest.raises(InterruptedError) if answer else contextlib.nullcontext():
            volunteer(guest, Resources(), Reporter(), agrees)
        return agrees.called

    answers = [("a", False), ("a", True), ("a", True), ("b", False)]
    assert [is_asked(*one) for one in answers] == [True, True, False, True]
