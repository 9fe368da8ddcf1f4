"""This machine on the network: it dials others, and accepts their streams."""

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from hivemind.proto import p2pd_pb2
from hivemind.utils.multiaddr import Multiaddr

from potluck.net.transport.address import Address, answering, listed
from potluck.net.transport.daemon import Daemon, read_record
from potluck.net.transport.identity import Identity
from potluck.net.transport.message import LinkError, Message, ProtocolError
from potluck.net.transport.stream import Pulse, Stream, Throttle, VersionError

OPEN_S = 6.0
_NAME = "/potluck"  # the same in every version, so that a mismatch can be explained
_ED25519 = bytes.fromhex("002408011220")  # how libp2p's name for a key begins
_MOST_STRANGERS, _MOST_FROM_ONE = 256, 32  # streams that have not yet said what they want
_FIRST_MESSAGE_BYTES = 4096  # all that a stranger may send
_Request = p2pd_pb2.Request


def libp2p_name(peer: str) -> bytes:
    return _ED25519 + bytes.fromhex(peer)


class Node:
    def __init__(self, identity: Identity, listen: Address | None = None, up_rate: float | None = None) -> None:
        """`listen` is in numbers. A node without it still accepts streams from those that it has dialled."""
        self.identity, self.daemon = identity.public, Daemon(identity, listen)
        self._throttle = Throttle(up_rate) if up_rate else None
        self._pulses: weakref.WeakValueDictionary[str, Pulse] = weakref.WeakValueDictionary()
        self._strangers: list[str] = []
        self._server: socket.socket | None = None

    def dial(self, peer: str, addresses: Sequence[Address], timeout_s: float) -> Stream:
        """Only an address that answers is given to the daemon, which would shun a failed one for minutes."""
        causes: dict[Address, str] = {}
        for given, address, _ in answering(addresses, timeout_s, causes):
            place = Multiaddr(address.multiaddr).to_bytes()
            connect = p2pd_pb2.ConnectRequest(peer=libp2p_name(peer), addrs=[place], timeout=int(OPEN_S))
            try:
                self.daemon.ask(_Request(type=_Request.CONNECT, connect=connect), OPEN_S).close()
                return self.open(peer)
            except VersionError:
                raise
            except LinkError as error:
                causes[given] = "another potluck is there" if "mismatch" in str(error) else "potluck does not answer"
        raise LinkError(listed(causes))

    def open(self, peer: str) -> Stream:
        """A new stream to a machine that is connected, whichever of the two dialled."""
        wanted = p2pd_pb2.StreamOpenRequest(peer=libp2p_name(peer), proto=[_NAME], timeout=int(OPEN_S))
        stream = self._stream(self.daemon.ask(_Request(type=_Request.STREAM_OPEN, streamOpen=wanted), OPEN_S), peer)
        try:
            stream.greet(OPEN_S)
        except BaseException:
            stream.close()
            raise
        return stream

    def disconnect(self, peer: str) -> None:
        """End the connection under all of a machine's streams. A dead one would otherwise be used again."""
        wanted = p2pd_pb2.DisconnectRequest(peer=libp2p_name(peer))
        with contextlib.suppress(LinkError):
            self.daemon.ask(_Request(type=_Request.DISCONNECT, disconnect=wanted), OPEN_S).close()

    def serve(self, handle: Callable[[Stream, Message], None]) -> None:
        """Give each stream that arrives, with its first message, to a thread of its own. It is closed afterwards."""
        path = self.daemon.folder / "streams"
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(str(path))
        self._server.listen(_MOST_STRANGERS)
        threading.Thread(target=self._accept, args=[self._server, handle], daemon=True).start()
        handler = p2pd_pb2.StreamHandlerRequest(
            addr=Multiaddr(f"/unix{path}").to_bytes(), proto=[_NAME], balanced=False
        )
        self.daemon.ask(_Request(type=_Request.STREAM_HANDLER, streamHandler=handler), OPEN_S).close()

    def check(self) -> None:
        self.daemon.check()

    def close(self) -> None:
        if self._server:
            with contextlib.suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
        self.daemon.close()

    def _stream(self, connection: socket.socket, peer: str) -> Stream:
        return Stream(connection, peer, self._pulses.setdefault(peer, Pulse()), self._throttle)

    def _accept(self, server: socket.socket, handle: Callable[[Stream, Message], None]) -> None:
        while server.fileno() >= 0:
            try:
                connection = server.accept()[0]
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
            else:
                threading.Thread(target=self._meet, args=[connection, handle], daemon=True).start()

    def _meet(self, connection: socket.socket, handle: Callable[[Stream, Message], None]) -> None:
        with connection, contextlib.suppress(LinkError):
            try:
                name = read_record(connection, p2pd_pb2.StreamInfo).peer
            except (OSError, EOFError):
                return
            peer = name.removeprefix(_ED25519).hex()
            crowded = len(self._strangers) >= _MOST_STRANGERS or self._strangers.count(peer) >= _MOST_FROM_ONE
            if crowded or not name.startswith(_ED25519):
                return
            with contextlib.closing(self._stream(connection, peer)) as stream:
                self._strangers.append(peer)
                try:
                    stream.greet(OPEN_S)
                    first = stream.receive_first(2 * OPEN_S, _FIRST_MESSAGE_BYTES)
                except (VersionError, ProtocolError):
                    time.sleep(1)  # for the greeting to arrive
                    raise
                finally:
                    self._strangers.remove(peer)
                handle(stream, first)
