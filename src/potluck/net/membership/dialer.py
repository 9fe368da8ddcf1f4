"""Reaching a pool's host, and its members directly or through it."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from potluck.errors import PotluckError
from potluck.memory import process
from potluck.net.membership.messages import Done, Hello, Welcome, expect
from potluck.net.membership.preflight import KNOCK_S, host_unreachable
from potluck.net.transport.address import Address
from potluck.net.transport.identity import Identity
from potluck.net.transport.invite import Invite
from potluck.net.transport.message import LinkError, Message
from potluck.net.transport.node import OPEN_S, Node
from potluck.net.transport.stream import Stream, VersionError

HOST_SILENCE_S, _RETRY_S = 10.0, 1.0
_Kind = TypeVar("_Kind", bound=Message)
_DIRECT_S, _SHUN_S = 1.0, 300.0  # how long a member's own port gets to answer, and is left alone if it does not


class Dialer:
    def __init__(
        self, invite: Invite, identity: Identity | None = None, listen: Address | None = None,
        up_rate: float | None = None,
    ) -> None:  # fmt: skip
        self.invite, self.node = invite, Node(identity or Identity(), listen, up_rate)
        self._shunned: dict[tuple[str, tuple[str, ...]], float] = {}
        for pid in self.node.daemon.pids:
            process.count_helper(pid)

    def dial(self, purpose: str, **details: Any) -> tuple[Stream, Welcome]:
        """Connect to the host, anew if need be."""
        try:
            stream = self.node.dial(self.invite.identity, self.invite.addresses, KNOCK_S)
        except VersionError as error:
            raise PotluckError(f"cannot use this pool's host: {error}. Upgrade the older potluck.") from error
        return stream, expect(self._introduce(stream, purpose, **details), Welcome)

    def dial_first(self, purpose: str, **details: Any) -> tuple[Stream, Welcome]:
        """As `dial`, but a failure is final."""
        try:
            return self.dial(purpose, **details)
        except LinkError as error:
            raise host_unreachable(str(error)) from error

    def ask(self, purpose: str, kind: type[_Kind]) -> tuple[Welcome, _Kind]:
        """A question with one answer."""
        stream, welcome = self.dial_first(purpose)
        with contextlib.closing(stream):
            try:
                return welcome, expect(stream.receive_first(OPEN_S), kind)
            except LinkError as error:
                raise host_unreachable(str(error)) from error

    def redial(self, purpose: str, **details: Any) -> tuple[Stream, Welcome]:
        """Until the host is back. A connection may be sound and in use, so it is dropped only if it gives no stream."""
        while True:
            try:
                return self.dial(purpose, **details)
            except LinkError:
                self.hang_up()
                time.sleep(_RETRY_S)

    def open_at(self, peer: str, addresses: Sequence[Address], purpose: str) -> Stream:
        """A stream to a machine that has the same invite."""
        expect(self._introduce(stream := self.node.dial(peer, addresses, 2 * _DIRECT_S), purpose), Done)
        return stream

    def open(self, purpose: str, **details: Any) -> Stream:
        """Another stream, on the connection that there is."""
        expect(self._introduce(stream := self.node.open(self.invite.identity), purpose, **details), Done)
        return stream

    def reach(self, peer: str, addresses: Sequence[str]) -> Stream:
        key = peer, tuple(addresses)
        if addresses and time.monotonic() >= self._shunned.get(key, 0):
            with contextlib.suppress(LinkError):
                return self.node.dial(peer, [*map(Address.parse, addresses)], _DIRECT_S)
            self.shun(peer, addresses)
        stream = self.open("relay", target=peer)
        stream.now_relayed()
        return stream

    def shun(self, peer: str, addresses: Sequence[str]) -> None:
        """Go through the host for a while."""
        now = time.monotonic()
        self._shunned = {key: end for key, end in list(self._shunned.items()) if end > now}
        self._shunned[peer, tuple(addresses)] = now + _SHUN_S

    def hang_up(self) -> None:
        self.node.disconnect(self.invite.identity)

    def close(self) -> None:
        for pid in self.node.daemon.pids:
            process.forget_helper(pid)
        self.node.close()

    def _introduce(self, stream: Stream, purpose: Any, **details: Any) -> Message:
        try:
            stream.send(Hello(purpose=purpose, secret=self.invite.secret, **details))
            answer = stream.receive_first(2 * OPEN_S if purpose == "relay" else OPEN_S)
            return answer if isinstance(answer, Done) else expect(answer, Welcome)
        except BaseException:
            stream.close()
            raise


def ask_status(invite: Invite, kind: type[_Kind]) -> _Kind:
    with contextlib.closing(Dialer(invite)) as dialer:
        return dialer.ask("status", kind)[1]
