"""An invite: one word with a host's addresses, its identity and its secret.

After the prefix comes base 32 of: a version byte, a byte that is 1 for volunteers, the identity, the secret, the
addresses with commas between, and a CRC-32 of all that.
"""

import base64
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from potluck.errors import UsageError
from potluck.net.transport.address import MOST_ADDRESSES, Address

VERSION = 1
FILE = "invite"  # in a host's folder
SECRET_BYTES = 16
_PREFIX = "potluck-"
_IDENTITY_BYTES, _MOST_BYTES = 32, 16384


@dataclass(frozen=True)
class Invite:
    identity: str  # this and the secret are in hexadecimal
    secret: str
    addresses: tuple[Address, ...]
    volunteers: bool = False  # whether it is to a training run, and not to a pool

    def __str__(self) -> str:
        body = bytes([VERSION, self.volunteers]) + bytes.fromhex(self.identity + self.secret)
        body += ",".join(map(str, self.addresses[:MOST_ADDRESSES])).encode()
        return _PREFIX + base64.b32encode(body + zlib.crc32(body).to_bytes(4)).decode().rstrip("=").lower()


def read_invite(given: str) -> Invite:
    """Parse an invite, given as its text, a file that holds it, or the host's folder."""
    path = Path(os.path.expanduser(given))
    if given.strip() and os.path.exists(path):
        return _parse(_read(path / FILE if path.is_dir() else path), f"the invite in {given}")
    if _PREFIX not in given.lower() or "/" in given:
        raise UsageError(
            f"{given[:60]!r} is neither an invite nor a file. An invite is one long word that starts with {_PREFIX}, "
            "and `potluck host` prints it."
        )
    return _parse(given, "the invite")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the invite in {path}: {error.strerror}.") from error
    return data.replace(b"\0", b"").decode("ascii", "ignore")  # whichever encoding it was saved in


def _parse(text: str, what: str) -> Invite:
    """Mail wraps long words and adds others, so take the run of words whose checksum holds."""
    for match in re.finditer(rf"{_PREFIX}(?=([a-z2-7\s>]*))", text.lower()[:_MOST_BYTES]):
        letters = ""
        for word in re.findall("[a-z2-7]+", match[1])[:64]:
            letters += word
            if body := _checked(letters):
                return _unpack(body, what)
    raise UsageError(f"{what} is cut off or mistyped. Copy it again, whole.")


def _checked(letters: str) -> bytes | None:
    try:
        data = base64.b32decode(letters.upper() + "=" * (-len(letters) % 8))
    except ValueError:
        return None
    return data[:-4] if zlib.crc32(data[:-4]).to_bytes(4) == data[-4:] else None


def _unpack(body: bytes, what: str) -> Invite:
    if body[0] != VERSION:
        raise UsageError(f"{what} has format version {body[0]}, and this potluck reads {VERSION}. Upgrade it.")
    middle, end = 2 + _IDENTITY_BYTES, 2 + _IDENTITY_BYTES + SECRET_BYTES
    places = body[end:].decode(errors="replace").split(",")[:MOST_ADDRESSES]
    addresses = tuple(Address.parse(place, f"an address in {what}") for place in places)
    return Invite(body[2:middle].hex(), body[middle:end].hex(), addresses, body[1:2] == b"\1")
