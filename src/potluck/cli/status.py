"""`potluck status`: who holds what in a pool."""

from typing import TYPE_CHECKING

from potluck.cli import options
from potluck.cli.running import running
from potluck.pool.advice import check_invite
from potluck.units import format_size

if TYPE_CHECKING:
    from potluck.pool.messages import Status


def status(invite: options.Invite, as_json: options.Json = False, debug: options.Debug = False) -> None:
    """Show a pool's members, and the layers that each holds."""
    with running(debug):
        checked, _ = check_invite(invite)
        from potluck.pool.contact import ask_status

        found = ask_status(checked)
        print(found.model_dump_json() if as_json else "\n".join(_lines(found)), flush=True)


def _lines(found: "Status") -> list[str]:
    state = "training" if found.training and found.ready else "ready" if found.ready else found.problem or "not ready"
    counts = [
        f"{label}: {count}." for label, count in (("Clients", found.clients), ("Joining", found.joining)) if count
    ]
    lines = [" ".join([f"{found.model}{f', {found.quant}' if found.quant else ''}: {state}.", *counts])]
    width = max((len(member.name) for member in found.members), default=0)
    for member in found.members:
        layers = f"layers {member.layers[0]}-{member.layers[-1]}" if member.layers else "no layers"
        figures = f"{format_size(member.room_bytes)} for weights, {member.round_trip_s * 1000:.0f} ms from the host"
        lines.append(f"  {member.name:<{width}}  {layers:<14} {member.state:<8} {figures}")
    return lines
