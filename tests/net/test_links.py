import contextlib
import socket
import struct
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from potluck.net.membership.messages import Done, File, Piece, Refusal
from potluck.net.transport.address import Address, free_address
from potluck.net.transport.identity import Identity
from potluck.net.transport.link import Inbox, Link, payload_of
from potluck.net.transport.message import LinkError, Message, ProtocolError, WrongPeerError
from potluck.net.transport.node import Node
from potluck.net.transport.records import Records
from potluck.net.transport.stream import Pulse, Stream, Throttle
from processes import until


@contextlib.contextmanager
def pair(throttle=None):
    near, far = socket.socketpair()
    with near, far:
        yield Stream(near, "far", Pulse(), throttle), Stream(far, "near", Pulse()), near


def frame(header, payload=b""):
    return struct.pack(">II", len(header), len(payload)) + header + payload


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (frame(b"Nothing {}"), "malformed"),
        (frame(b'Free {"sequence": -1}'), "malformed"),
        (frame(b'Norm {"turn": 1, "squared": NaN}'), "malformed"),
        (frame(b'Norm {"turn": 1, "squared": 1e999}'), "malformed"),
        (frame(b"Done " + b"[" * 50_000), "malformed"),
        (struct.pack(">II", 2**31, 0), "oversized"),
        (struct.pack(">II", 7, 2**31), "oversized"),
        (frame(b"Piece {}", bytes(7)), "wrong size"),
        (frame(b"Piece {}", struct.pack("ff", 1, float("inf"))), "not finite"),
    ],
    ids=range(9),
)
def test_a_bad_frame_is_refused(data, cause):
    with pair() as (_, far, raw):
        link = Link(far, payload_bytes=8)
        raw.sendall(data)
        with pytest.raises(ProtocolError, match=cause):
            link.inbox.get(30).tensor(2)


@given(st.sampled_from(sorted(Message._kinds)), st.binary(max_size=30) | st.just(b"{}"))
def test_any_bytes_are_a_message_or_refused(kind, body):
    with contextlib.suppress(ProtocolError):
        assert Message.decode(kind + b" " + body).encode().startswith(kind + b" {")


@pytest.mark.parametrize(
    "name", ["../a.json", "/a.json", "a/../../b.json", "a\\b.json", "model.py", ".lock", "a\0.txt"]
)
def test_a_host_cannot_name_code_or_a_file_outside_the_folder(name):
    with pytest.raises(ValueError, match="not the name"):
        File(name=name, size_bytes=1)


def test_text_cannot_command_a_terminal():
    assert Message.decode(b'Refusal {"reason": "a\\u001b[2J\\nb"}') == Refusal(reason="a [2J b")


def test_silence_ends_a_link_and_a_slow_reader_does_not():
    with pair() as (_, far, _), pair() as (one, other, _):
        silent = Link(far, silence_s=1)
        sender, reader = Link(one, silence_s=3), Link(other, Inbox(1), payload_bytes=1 << 20, silence_s=3)
        values = torch.randn(8, 1 << 18)
        thread = threading.Thread(target=lambda: [sender.send(Piece(), payload_of(row)) for row in values])
        thread.start()
        with pytest.raises(LinkError, match="stopped answering"):
            silent.inbox.get(30)
        time.sleep(2.2)
        assert thread.is_alive()  # held back by the full inbox
        assert torch.equal(torch.stack([reader.inbox.get(30).tensor(1 << 18) for _ in values]), values)
        thread.join()


def test_a_frozen_peer_is_noticed_behind_a_full_inbox():
    with pair() as (frozen, far, _):
        link = Link(far, Inbox(1), silence_s=1)
        frozen.send(Done()), frozen.send(Done())
        with pytest.raises(LinkError):
            link.send(Piece(), bytes(1 << 24))
        assert "stopped answering" in str(link.inbox.error)


def test_a_throttle_holds_the_rate():
    with pair(Throttle(1e6)) as (near, far, _):
        link, start = Link(far, payload_bytes=1 << 20), time.monotonic()
        near.send(Piece(), bytes(300_000))
        assert (len(link.inbox.get(30).payload), time.monotonic() - start > 0.24) == (300_000, True)


def test_nodes_know_each_other_and_records_need_a_key_and_expire():
    address, keys, seen = free_address(Address("127.0.0.1", 0)), {}, []
    with contextlib.closing(Node(Identity(), address)) as host, contextlib.closing(Node(Identity())) as member:
        host.serve(lambda stream, first: seen.append((stream.peer, first)))
        with pytest.raises(WrongPeerError, match="another potluck is there"):
            member.dial(Identity().public, [address], 5)
        member.dial(host.identity, [address], 5).send(Done())
        assert until(lambda: seen) == [(member.identity, Done())]

        stored, own = Records(host, keys.get), Records(member, lambda _: "key")
        stored.keep()
        keys[member.identity] = "key"
        own.join(host.identity)
        assert own.announce([0, 2], time.time() - 28.5)
        assert stored.read() == {member.identity: [0, 2]}
        until(lambda: not stored.read(), 10)

        def accepted(value, now):
            own.join(host.identity)  # after a refusal, the DHT would not ask the host again
            return own.announce(value, now)

        assert not accepted("x" * 2000, time.time())
        assert not accepted([0, 2], time.time() + 3600)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(own, "_identity", host.identity)  # another's record, signed with its own key
            assert not accepted([0, 2], time.time())
        keys[member.identity] = "another"
        assert (accepted([0, 2], time.time()), stored.read()) == (False, {})
        keys[member.identity] = "key"
        assert accepted([0, 2], time.time())
        own.close()
        stored.close()
    assert not host.daemon.folder.exists()
