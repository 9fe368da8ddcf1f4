"""Network addresses: parsing them, finding a free port, and probing which of them answer."""

import contextlib
import errno
import ipaddress
import queue
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from potluck.errors import PotluckError, UsageError

MOST_ADDRESSES = 6  # of one machine
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]{2,45})\]|([A-Za-z0-9_.-]{0,253}))(?::([0-9]{1,5}))?")
_VIRTUAL = ("docker", "br-", "veth", "virbr")  # interfaces that no other machine reaches


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str = "an address", port: int | None = None) -> "Address":
        """Parse HOST:PORT. A missing host means every interface, and `port` is the default port."""
        match = _ADDRESS.fullmatch(f":{text}" if text.isdigit() else text.strip())
        if match and match[3]:
            port = int(match[3])
        if not match or not text.strip() or port is None or port > 65535:
            raise UsageError(f"{option} must be HOST:PORT, such as 192.168.1.5:7685, not {text[:80]!r}.")
        return cls(match[1] or match[2] or "0.0.0.0", port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def multiaddr(self) -> str:
        """The address in libp2p's notation. The host must be numeric."""
        return f"/ip{6 if ':' in self.host else 4}/{self.host}/tcp/{self.port}"

    @property
    def scope(self) -> str:
        """Who can reach it: "machine", "network", "anyone", or for a wildcard "all". A name is taken to be public."""
        try:
            ip = ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            return "network" if "." not in self.host or self.host.endswith((".local", ".lan")) else "anyone"
        if ip.is_unspecified:
            return "all"
        if ip.is_loopback:
            return "machine"
        return "anyone" if ip.is_global else "network"

    def spelled_out(self) -> list["Address"]:
        """This machine's addresses for a wildcard, the most widely reachable first. Otherwise just this one."""
        if self.scope != "all":
            return [self]
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        states = psutil.net_if_stats()
        found = [
            Address(one.address, self.port)
            for name, addresses in psutil.net_if_addrs().items()
            for one in addresses
            if one.family == family and "%" not in one.address and states[name].isup and not name.startswith(_VIRTUAL)
        ]
        return sorted(found, key=lambda address: ("anyone", "network", "machine").index(address.scope))


def free_address(wanted: Address, option: str = "--listen") -> Address:
    """The numeric form of `wanted`, checked by listening on it. Port 0 becomes a free one."""
    try:
        family, *_, place = socket.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(place[:2], family=family) as server:
            return Address(*server.getsockname()[:2])
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PotluckError(f"port {wanted.port} is in use. Stop what uses it, or give {option} another.") from error
        raise UsageError(
            f"cannot listen on {wanted}: {_cause(error)}. Give {option} one of this machine's addresses, such as "
            "0.0.0.0:7685. A public name goes in --announce."
        ) from error


def probe(
    addresses: Sequence[Address], timeout_s: float, causes: dict[Address, str]
) -> Iterator[tuple[Address, Address, str]]:
    """Connect to all at once. Yield (address, its numeric form, local IP) as each answers; the rest get `causes`."""
    results: queue.SimpleQueue[tuple[Address, Address, str] | None] = queue.SimpleQueue()

    def attempt(address: Address) -> None:
        try:
            with socket.create_connection((address.host, address.port), timeout_s) as connection:
                results.put((address, Address(*connection.getpeername()[:2]), connection.getsockname()[0]))
        except (OSError, UnicodeError) as error:
            causes[address] = _cause(error)
            results.put(None)

    causes.update(dict.fromkeys(addresses, "no answer"))
    for address in addresses:
        threading.Thread(target=attempt, args=[address], daemon=True).start()
    deadline = time.monotonic() + timeout_s + 0.1  # looking up a name has no limit of its own
    with contextlib.suppress(queue.Empty):
        for _ in addresses:
            if result := results.get(timeout=max(0.0, deadline - time.monotonic())):
                yield result


def describe_failures(causes: dict[Address, str]) -> str:
    return "; ".join(f"{address}: {cause}" for address, cause in causes.items()) or "it has no open port"


def _cause(error: Exception) -> str:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "unknown name"
    if isinstance(error, TimeoutError):
        return "no answer"
    return str(getattr(error, "strerror", None) or error).partition(" (")[0].lower()
