"""A peer that speaks version 1 of the protocol with none of potluck's code: invites, the greeting and frames."""

import base64
import contextlib
import json
import socket
import struct
import subprocess
import tempfile
import zlib
from importlib import resources

import varint
from hivemind.proto import p2pd_pb2
from hivemind.utils.multiaddr import Multiaddr

from processes import until

GREETING = b"potluck\x00\x01"
_PROTOCOL = "/potluck"
_ED25519 = bytes.fromhex("002408011220")  # how libp2p's name for a key begins
_SIZES = struct.Struct(">II")
_TIMEOUT_S = 60


def invite_of(host):
    """The invite for the fields of a `host.json`."""
    body = bytes([1, host["volunteers"]]) + bytes.fromhex(host["identity"] + host["secret"])
    body += ",".join(host["addresses"]).encode()
    body += zlib.crc32(body).to_bytes(4, "big")
    return "potluck-" + base64.b32encode(body).decode().rstrip("=").lower()


class Stream:
    def __init__(self, file):
        self._file = file

    def write(self, data):
        self._file.write(data)
        self._file.flush()

    def read(self, size_bytes):
        data = self._file.read(size_bytes)
        assert len(data) == size_bytes, "the stream has ended"
        return data

    def send(self, kind, **fields):
        message = f"{kind} {json.dumps(fields)}".encode()
        self.write(_SIZES.pack(len(message), 0) + message)

    def receive(self, kind):
        """The fields and the payload of the next message, which must be of this kind."""
        sizes = (0, 0)
        while sizes == (0, 0):  # a heartbeat
            sizes = _SIZES.unpack(self.read(_SIZES.size))
        name, _, body = self.read(sizes[0]).decode().partition(" ")
        assert name == kind, f"it sent {name} {body}"
        return json.loads(body), self.read(sizes[1])


@contextlib.contextmanager
def dial(host, purpose):
    """A stream to the host with this `host.json`, after the greeting and the Hello."""
    peer = _ED25519 + bytes.fromhex(host["identity"])
    address = Multiaddr(f"/ip4/127.0.0.1/tcp/{host['port']}").to_bytes()
    connect = p2pd_pb2.ConnectRequest(peer=peer, addrs=[address], timeout=_TIMEOUT_S)
    opening = p2pd_pb2.StreamOpenRequest(peer=peer, proto=[_PROTOCOL], timeout=_TIMEOUT_S)
    with _daemon() as control:
        with _granted(control, p2pd_pb2.Request(type=p2pd_pb2.Request.CONNECT, connect=connect)):
            pass
        with _granted(control, p2pd_pb2.Request(type=p2pd_pb2.Request.STREAM_OPEN, streamOpen=opening)) as stream:
            stream.write(GREETING)
            greeting = stream.read(len(GREETING))
            assert greeting == GREETING, f"the host greets with {greeting}"
            stream.send("Hello", purpose=purpose, secret=host["secret"], name="", target=None, edition=None)
            yield stream


@contextlib.contextmanager
def _daemon():
    """The control socket of a libp2p daemon that listens nowhere, and dials only what it is told to."""
    program = resources.files("hivemind.hivemind_cli") / "p2pd"
    with tempfile.TemporaryDirectory() as folder:
        control = f"{folder}/control"
        options = [f"-listen=/unix{control}", "-noListenAddrs", "-relay=0", "-relayService=0", "-relayDiscovery=0"]
        with subprocess.Popen([program, "-q", *options]) as daemon:
            try:
                until(lambda: _answers(control), _TIMEOUT_S)
                yield control
            finally:
                daemon.kill()


def _answers(control):
    with socket.socket(socket.AF_UNIX) as connection:
        return connection.connect_ex(control) == 0


@contextlib.contextmanager
def _granted(control, request):
    """The connection on which the daemon granted a request. After opening a stream, it is that stream."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(control)
        with connection.makefile("rwb") as file:
            stream = Stream(file)
            data = request.SerializeToString()
            stream.write(varint.encode(len(data)) + data)
            response = p2pd_pb2.Response.FromString(stream.read(varint.decode_stream(file)))
            assert response.type == p2pd_pb2.Response.OK, response.error.msg
            yield stream
