"""Joining: first all that can be refused quickly, and the host's welcome. Then the slow imports."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from potluck.net.membership.joining import Joining, open_mirror
from potluck.options import Resources
from potluck.progress import Progress

if TYPE_CHECKING:
    from potluck.net.membership.dialer import Dialer
    from potluck.net.membership.messages import Description
    from potluck.net.membership.mirror import Mirror


def run_member(
    dialer: "Dialer", folder: Path, addresses: list[str], joining: Joining, resources: Resources, progress: Progress,
    note: Callable[[str], None],
) -> NoReturn:  # fmt: skip
    from potluck.net.membership.dialer import HOST_SILENCE_S
    from potluck.net.transport.link import Link

    def checked_mirror(description: "Description") -> "Mirror":
        description.check_quant(joining.quant)
        return open_mirror(dialer, joining, folder, description)

    stream, welcome = dialer.dial_first("join", name=joining.shown_name)
    link = Link(stream, silence_s=HOST_SILENCE_S)
    checked_mirror(welcome.description)
    note(f"Joined the pool for {welcome.description.name} as {welcome.name}. Ctrl-C leaves it.")
    from potluck.pool.member.agent import Agent

    Agent(dialer, joining.shown_name, addresses, checked_mirror, resources, folder, progress, note).run(link, welcome)
