"""Which seeders a volunteer goes back to, over real sockets."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest

from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Done, Refusal
from potluck.net.transport.message import LinkError
from potluck.net.transport.stream import Pulse, Stream
from potluck.progress import silent
from potluck.volunteer.messages import Blob, Part
from potluck.volunteer.store import Store
from potluck.volunteer.worker.fetcher import Fetcher


class AskedHost(Exception):
    pass


class Connection:
    """It lists one seeder, which gives `answers` in turn."""

    def __init__(self, answers):
        self.answers, self.dials = answers, 0
        self.news = SimpleNamespace(direct=False)
        self.records = SimpleNamespace(read=lambda: {"seeder": [True, "127.0.0.1:1"]})
        self.dialer = Dialer.__new__(Dialer)  # with no daemon
        self.dialer.node = SimpleNamespace(identity="own", dial=self.dial)
        self.dialer.invite = SimpleNamespace(secret="ab")

    def dial(self, *_):
        self.dials += 1
        near, far = (Stream(end, "peer", Pulse()) for end in socket.socketpair())
        threading.Thread(target=self.seed, args=[far], daemon=True).start()
        return near

    def seed(self, stream):
        with contextlib.closing(stream), contextlib.suppress(LinkError):
            for answer in self.answers:
                stream.receive_first(30)
                stream.send(answer)

    def asking(self, purpose):
        raise AskedHost


@pytest.mark.parametrize(
    ("answers", "shunned"),
    [
        ([Refusal(reason="it is busy")], False),  # these two are what 0.1.0 sends
        ([Done(), Refusal(reason="it does not have that file")], False),
        ([Refusal(reason="in other words")], False),
        ([Refusal(reason="it is busy", kind="failure")], True),
        ([Done(), Part()], True),
        ([], True),
    ],
)
def test_a_broken_seeder_is_shunned_and_a_busy_one_is_not(tmp_path, answers, shunned):
    connection = Connection(answers)
    fetcher = Fetcher(connection, Store(tmp_path / "store"), {}, None, False, silent)
    for _ in range(2):
        with pytest.raises(AskedHost):
            fetcher._get(Blob(name="ab", size_bytes=10), 1)
    assert connection.dials == (1 if shunned else 2)
