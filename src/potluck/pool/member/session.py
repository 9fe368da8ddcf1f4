"""One client's use of this member: its link to the client, and those to the members on either side."""

import secrets
import threading

from potluck.model.forward_batch import ForwardBatch
from potluck.net.membership.dialer import Dialer
from potluck.net.membership.messages import Done, expect
from potluck.net.membership.shift import Shift
from potluck.net.transport.link import Envelope, Inbox, Link
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.node import OPEN_S
from potluck.net.transport.stream import Stream, on_error
from potluck.pool.member.worker import Worker
from potluck.pool.messages import Apply, Attach, Commit, Onward

LONGEST_TEXT = 1 << 20  # for a model that states no limit


class Session:
    """`before` and `after` lead to the neighbours in the ring. At either end of it, that is the client."""

    def __init__(self, stream: Stream, dialer: Dialer, worker: Worker, shift: Shift) -> None:
        self.token = secrets.token_hex(16)
        self.inbox = Inbox()
        self.client = self.before = self.after = Link(stream, self.inbox)
        self.ended = threading.Event()  # set once its memory is freed
        self.residency = 0, 0  # the resident and paged bytes of the weights that it has loaded for itself, to train
        self.awaits_save = False  # whether steps of this shift would be lost with this member
        self._dialer, self.worker, self.shift = dialer, worker, shift

    def attach(self, stream: Stream) -> None:
        """Take the stream of the member before this one, until it ends."""
        if self.before is self.client and not self.inbox.error:
            stream.send(Done())
            self.before = link = Link(stream, self.inbox)
            if self.inbox.error:
                link.close()
            link.wait_closed()

    def connect(self, onward: Onward) -> bool:
        """Connect to the next member, if there is one. Return whether it was reached directly."""
        if not (onward.peer and onward.token):
            return False
        stream = self._dialer.reach(onward.peer, onward.addresses)
        with on_error(stream.close):
            stream.send(Attach(token=onward.token))
            expect(stream.receive_first(OPEN_S), Done)
        self.after = Link(stream, self.inbox)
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
        """Forward a command to the next member. The client does not need it back."""
        if self.after is not self.client:
            self.after.send(message)
        if isinstance(message, Commit):
            self.awaits_save = False
        elif isinstance(message, Apply) and not self.shift.is_over:
            self.awaits_save = True

    def close(self) -> None:
        for link in {self.client, self.before, self.after}:
            link.close()


def check_step(step: ForwardBatch, most_tokens: int, context: int | None) -> None:
    """Refuse a malformed batch from another machine."""
    context = context or LONGEST_TEXT
    if not (
        0 < len(step) == len(step.positions) == len(step.parents) == len(step.lengths) <= most_tokens
        and len(step.runs()) == len(set(step.sequences))
        and all(0 <= position < context for position in step.positions)
        and all(0 <= length <= 2 * context for length in step.lengths)
        and min(step.parents) >= -1
        and not step.stand_in
        and len(step.tokens) in (0, len(step))
    ):
        raise ProtocolError("it sent a step that makes no sense")
