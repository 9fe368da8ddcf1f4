"""One client's use of this member: its link to the client, and those to the members on either side."""

import secrets
import threading

from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Done, expect
from potluck.net.transport.link import Envelope, Inbox, Link
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream
from potluck.pool.messages import Attach, Onward


class Session:
    """Without a member on one side, the client is there."""

    def __init__(self, stream: Stream, dialer: Dialer) -> None:
        self.token, self.inbox = secrets.token_hex(16), Inbox()
        self.client = self.before = self.after = Link(stream, self.inbox)
        self.ended = threading.Event()  # once it has let go of its memory
        self._dialer = dialer

    @property
    def is_last(self) -> bool:
        return self.after is self.client

    def allow(self, payload_bytes: int, capacity_bytes: int) -> None:
        self.inbox.capacity_bytes = capacity_bytes
        for link in self._links():
            link.payload_bytes = payload_bytes

    def attach(self, stream: Stream) -> None:
        """Take the stream of the member before this one, until it ends."""
        if self.before is self.client and not self.inbox.error:
            stream.send(Done())
            self.before = link = Link(stream, self.inbox, self.client.payload_bytes)
            if self.inbox.error:
                link.close()
            link.wait()

    def connect(self, onward: Onward) -> bool:
        """Return whether the next member was reached directly."""
        if not (onward.peer and onward.token):
            return False
        stream = self._dialer.reach(onward.peer, onward.addresses)
        try:
            stream.send(Attach(token=onward.token))
            expect(stream.receive_first(OPEN_S), Done)
        except BaseException:
            stream.close()
            raise
        self.after = Link(stream, self.inbox, self.client.payload_bytes)
        return not stream.relayed

    def receive(self, backward: tuple[type[Message], ...] = ()) -> Envelope:
        """The next message, which must have come from the proper side. It is not given once the session has ended."""
        envelope = self.inbox.get()
        if self.inbox.error:
            raise LinkError(str(self.inbox.error))
        if envelope.link is not (self.after if isinstance(envelope.message, backward) else self.before):
            raise ProtocolError("a message came from the wrong side")
        return envelope

    def pass_on(self, message: Message) -> None:
        """A command that the client need not hear again."""
        if not self.is_last:
            self.after.send(message)

    def close(self) -> None:
        for link in self._links():
            link.close()

    def _links(self) -> set[Link]:
        return {self.client, self.before, self.after}
