"""What a run asks of its host and of each volunteer: files, traffic and disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from potluck.units import counted, format_size
from potluck.updates.flat_params import Sizes
from potluck.updates.update_file import coded_bytes
from potluck.volunteer import pacing
from potluck.volunteer.fragments import Fragments
from potluck.volunteer.host.disk import update_bytes
from potluck.volunteer.messages import Brief
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.slices import Ranges, Units
from potluck.volunteer.tasks import Length, Task

_DAY_S = 86400


@dataclass(frozen=True)
class Terms:
    state: Path
    moving: Sizes
    wait_for: int
    up_rate: float | None
    step_s: float  # an estimate, for a volunteer like this machine
    settled: Brief  # all but its daily traffic
    units: Units
    group_size: int | None = None  # if the user has set it
    momentum_shares: Mapping[str, float] = field(default_factory=dict)

    @property
    def incoming(self) -> Path:
        return self.state / "incoming"

    @property
    def most_update_bytes(self) -> int:
        return update_bytes(self.moving)

    @cached_property
    def fragments(self) -> Fragments:
        return Fragments(self.moving, self.settled.fragments)

    def sent_by(self, task: Task) -> Ranges | None:
        """The values that a task's update must have."""
        return self.fragments.sent(self.units.ranges(task.slice), task.fragment)

    @cached_property
    def _update_bytes(self) -> tuple[int, int]:
        return coded_bytes(self.moving, UP_BITS), coded_bytes(self.moving, DOWN_BITS)

    def traffic(self, measured_rate: float | None = None, merge_s: float = 0.0) -> Traffic:
        rate = self.up_rate or measured_rate or pacing.HOME_UP_RATE
        return Traffic(*self._update_bytes, rate, merge_s, self.group_size).in_fragments(self.fragments.count)

    def daily_bytes(self, traffic: Traffic, length: Length, volunteers: int, round_s: float = 0.0) -> tuple[int, int]:
        """One volunteer's traffic a day, up and down. `round_s` is what a round's steps have taken."""
        exchange_s = traffic.exchange_s(volunteers, 0)
        steps = length.sync_every or pacing.round_steps(exchange_s, self.step_s, length.steps, length.fragments)
        count = min(_DAY_S / max(round_s or steps * self.step_s, exchange_s), -(-length.steps // steps))
        data_bytes = 4 * steps * self.settled.step_tokens
        return int(count * traffic.up_bytes), int(count * (traffic.down_bytes + data_bytes))

    def brief(self, traffic: Traffic, rounds: Rounds) -> Brief:
        up, down = self.daily_bytes(traffic, rounds.length, max(self.wait_for, len(rounds.present)), rounds.last_s)
        return self.settled.model_copy(update={"daily_up_bytes": up, "daily_down_bytes": down})

    def lines(self, length: Length) -> list[str]:
        traffic = self.traffic()
        up, down = (self.wait_for * size for size in self.daily_bytes(traffic, length, self.wait_for))
        part = f", which is 1/{traffic.fragments} of the weights (--fragments)" if traffic.fragments > 1 else ""
        return [
            f"In each round a volunteer sends {format_size(traffic.up_bytes)} and gets "
            f"{format_size(traffic.down_bytes)}{part}.",
            f"The host's traffic a day, by estimate, with {counted(self.wait_for, 'volunteer')} as "
            f"fast as this machine: {format_size(up)} in and {format_size(down)} out.",
        ]
