"""The options of a run with volunteers, beside those of any run. They are checked without importing torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from potluck.errors import UsageError
from potluck.net.membership.preflight import require_network
from potluck.net.transport.invite import Invite
from potluck.training.options import Options, flag
from potluck.units import parse_rate
from potluck.volunteer.pacing import MOST_FRAGMENTS, MOST_MEMBERS, MOST_STEPS, MOST_VOLUNTEERS

if TYPE_CHECKING:
    from potluck.net.membership.hosting import Volunteers

_NOT_WITH_VOLUNTEERS = ("pool", "save_every", "eval_data", "eval_every", "trust_remote_code")
_MOST = {"wait_for": MOST_VOLUNTEERS, "sync_every": MOST_STEPS, "group_size": MOST_MEMBERS, "fragments": MOST_FRAGMENTS}


@dataclass(frozen=True)
class HostOptions:
    """As the user gives them, to `train --volunteers` or to `potluck.host`. None is the default."""

    listen: str | None = None
    announce: str | None = None
    wait_for: int | None = None
    sync_every: int | None = None
    max_up: str | None = None
    group_size: int | None = None
    fragments: int | None = None

    def parse(self, others: Mapping[str, Any], show: Callable[[Invite], None]) -> "Volunteers":
        """The checked settings. `others` are the rest of the user's options, some of which cannot go with these."""
        if given := [name for name in _NOT_WITH_VOLUNTEERS if others.get(name)]:
            raise UsageError(f"{flag(given[0])} cannot go with --volunteers.")
        if others.get("objective") == "dpo":
            raise UsageError("--objective dpo cannot go with --volunteers. Train alone, or with --pool.")
        for name, most in _MOST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise UsageError(f"{flag(name)} must be from 1 to {most:,}, not {value!r}.")
        require_network()
        from potluck.net.membership.hosting import Hosting, Volunteers

        up_rate = None if self.max_up is None else parse_rate(str(self.max_up))
        hosting = Hosting.parse(self.listen, self.announce, show, up_rate)
        return Volunteers(hosting, self.wait_for or 1, self.sync_every, self.group_size, self.fragments)


def with_volunteers_defaults(options: Options, given: Mapping[str, Any]) -> Options:
    """The run's options, with the defaults that differ from one machine's. `given` are those that the user set."""
    if options.from_scratch and not given.get("optimizer"):
        return replace(options, optimizer="muon")
    return options
