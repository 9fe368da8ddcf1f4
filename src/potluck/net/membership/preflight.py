"""Network checks and advice that run before hivemind and torch are imported, which takes seconds."""

import importlib.util
import sys
from collections.abc import Sequence

from potluck.errors import PotluckError, UsageError
from potluck.net.transport.address import Address, describe_failures, probe
from potluck.net.transport.invite import Invite, read_invite

DEFAULT_PORT = 7685
PROBE_S = 5.0


def require_network() -> None:
    if sys.platform == "win32":
        raise UsageError(
            "pools and volunteers need Linux or macOS. On Windows, run potluck inside WSL2 (`wsl --install`): "
            "see docs/pools.md."
        )
    if not importlib.util.find_spec("hivemind"):
        raise UsageError("pools and volunteers need the `net` extra. In potluck's folder, run: pip install '.[net]'")


def check_invite(given: str, for_a_pool: bool = False) -> tuple[Invite, str]:
    """Read an invite and check that its host answers. Return it, and the local IP that reaches the host."""
    require_network()
    invite = read_invite(given)
    if for_a_pool and invite.volunteers:
        raise UsageError("this invite is to a training run with volunteers, not to a pool. `potluck join` takes it.")
    causes: dict[Address, str] = {}
    for _, _, own in probe(invite.addresses, PROBE_S, causes):
        return invite, own
    raise host_unreachable(describe_failures(causes), invite.addresses)


def host_unreachable(cause: str, addresses: Sequence[Address] = ()) -> PotluckError:
    private = addresses and all(address.scope == "network" for address in addresses)
    advice = "this invite works only on its network" if private else "its port must be open to this machine"
    return PotluckError(f"cannot reach the host ({cause}). Check that the host is running; {advice}.")


def reach_warning(addresses: Sequence[Address], port: int) -> str | None:
    """A warning, if an invite with these addresses will not work from everywhere."""
    scopes = {address.scope for address in addresses}
    if "anyone" in scopes:
        return None
    return (
        f"This invite works on this {'network' if 'network' in scopes else 'machine'} alone. For friends elsewhere:\n"
        f"  - forward TCP port {port} on your router to this machine, and pass --announce PUBLIC-NAME:{port}; or\n"
        "  - put every machine on one VPN, such as Tailscale; or\n"
        "  - host on a small rented server, which needs no weights."
    )
