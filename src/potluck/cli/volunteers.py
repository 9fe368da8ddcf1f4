"""The options of `train --volunteers`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from potluck.cli.display import ProgressBar
from potluck.cli.pooling import host_addresses, show_invite, stop_on_termination
from potluck.errors import UsageError
from potluck.options import Resources
from potluck.training.callbacks import Callbacks
from potluck.training.options import Options, flag
from potluck.units import parse_rate
from potluck.volunteer.pacing import MOST_STEPS, MOST_VOLUNTEERS

if TYPE_CHECKING:
    from potluck.training.run import Trainer


@dataclass(frozen=True)
class VolunteerOptions:
    listen: str | None
    announce: str | None
    wait_for: int | None
    sync_every: int | None
    max_up: str | None

    def check(self, wanted: bool, others: Mapping[str, object]) -> None:
        """`others` are the options that cannot go with volunteers."""
        if not wanted and (given := [name for name, value in asdict(self).items() if value is not None]):
            raise UsageError(f"{flag(given[0])} is for a run with --volunteers.")
        if wanted and (given := [name for name, value in others.items() if value]):
            raise UsageError(f"{given[0]} cannot go with --volunteers.")
        for name, most in (("wait_for", MOST_VOLUNTEERS), ("sync_every", MOST_STEPS)):
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise UsageError(f"{flag(name)} must be from 1 to {most:,}, not {value}.")

    def open_trainer(
        self, model: str, data: Path, out: Path, options: Options, resources: Resources, callbacks: Callbacks,
        progress: ProgressBar,
    ) -> "Trainer":  # fmt: skip
        stop_on_termination()
        listen, announce = host_addresses(self.listen, self.announce)
        up_rate = None if self.max_up is None else parse_rate(self.max_up)
        from potluck.volunteer.host.trainer import Hosting, VolunteerTrainer

        show = partial(show_invite, progress, out)
        hosting = Hosting(listen, announce, self.wait_for or 1, self.sync_every, up_rate, show)
        return VolunteerTrainer(model, data.expanduser(), out.expanduser(), options, resources, callbacks, hosting)
