"""An identity is an Ed25519 key. Others know a machine by the public half, in hexadecimal."""

import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from potluck.cache import read_versioned, write_whole
from potluck.errors import UsageError

VERSION = 1
FILE = "identity.json"


@dataclass(frozen=True)
class Identity:
    private: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def public(self) -> str:
        return Ed25519PrivateKey.from_private_bytes(self.private).public_key().public_bytes_raw().hex()

    @classmethod
    def kept_in(cls, folder: Path) -> "Identity":
        """The identity stored in a folder, created if there is none. The caller has locked the folder."""
        if not (path := folder / FILE).exists():
            write_whole(path, json.dumps({"version": VERSION, "key": cls().private.hex()}), durable=True, private=True)
        advice = "Restore it, or give another --dir"
        record = read_versioned(path, VERSION, advice)
        try:
            identity = cls(bytes.fromhex(record["key"]))
            Ed25519PrivateKey.from_private_bytes(identity.private)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged. {advice}.") from error
        return identity
