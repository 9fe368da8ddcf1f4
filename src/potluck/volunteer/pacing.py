"""DiLoCo's schedule, as pure functions of rates: inner steps in a round, overlap, and whom the host serves itself."""

import math
from dataclasses import dataclass

HOME_UP_RATE, HOME_DOWN_RATE = 20e6 / 8, 100e6 / 8  # assumed of a link that has not been measured
LONGEST_S = 7200.0  # of a round
GRACE = 0.2  # the share of a round that stragglers get after a third have finished
MOST_VOLUNTEERS, MOST_STEPS = 1024, 100_000
_LEAST_STEPS, _LEAST_ROUNDS = 15, 20
_EXCHANGES_A_ROUND, _MOST_CARRIED = 4, 8
_SHORT_WAIT_S = 10.0
RECEIVING, SENDING = 64, 24  # the host's transfers at once: enough for home links to fill 1 Gbit/s
SNAPSHOT_EVERY = 8  # rounds, whose merged updates together are as large as one full base
RATE_FACTOR = 2  # times the default learning rate of one machine, whose noise nothing averages out
FIRST_SEEDERS = 6  # that get a merged update from the host, and pass it to the other seeders too


@dataclass(frozen=True)
class Traffic:
    """One volunteer's bytes in a round, and the host's bandwidth and merge time."""

    up_bytes: int
    down_bytes: int
    host_rate: float = HOME_UP_RATE  # each way
    merge_s: float = 0.0

    def carried(self, seeder_rate: float = HOME_UP_RATE) -> int:
        """The volunteers that one seeder serves, in a third of the longest round."""
        return min(_MOST_CARRIED, int(seeder_rate * LONGEST_S / 3 / self.down_bytes))

    def direct(self, volunteers: int, seeders: int) -> int:
        """The volunteers that the host serves itself, seeders first."""
        first = min(seeders, FIRST_SEEDERS) if self.carried() * FIRST_SEEDERS >= 2 * seeders else seeders
        return min(volunteers, max(first, volunteers - seeders * self.carried()))

    def exchange_s(self, volunteers: int, seeders: int) -> float:
        """The time from the end of a round's steps until everyone has its merged update."""
        direct = self.direct(volunteers, seeders)
        up_s = self.up_bytes * max(1 / HOME_UP_RATE, volunteers / self.host_rate)
        down_s = self.down_bytes * max(1 / HOME_DOWN_RATE, direct / self.host_rate)
        return up_s + self.merge_s + down_s + self.down_bytes * (volunteers - direct) / max(1, seeders) / HOME_UP_RATE


def round_steps(exchange_s: float, step_s: float, run_steps: int) -> int:
    """Inner steps in a round: enough to dwarf the exchange, yet leaving enough rounds. `step_s` is 0 if unknown."""
    if not step_s:
        return _LEAST_STEPS
    wanted = max(_LEAST_STEPS, min(int(_EXCHANGES_A_ROUND * exchange_s / step_s), run_steps // _LEAST_ROUNDS))
    return max(1, min(wanted, MOST_STEPS, int(LONGEST_S / step_s)))


def steps_ahead(exchange_s: float, step_s: float, steps: int) -> int:
    """How far a volunteer trains past a round whose result it lacks. Stale steps are worth less than a short wait."""
    least = -(-steps // 5)
    if exchange_s < _SHORT_WAIT_S or not step_s:
        return least
    return min(2 * steps, max(least, math.ceil(2 * exchange_s / step_s)))


def outer_momentum(done: int, rounds: int) -> float:
    """Outer momentum, rising from half its peak to all. The peak is low if the run is too short to undo overshoot."""
    peak = max(0.0, min(0.8, 1 - 3.1 / math.sqrt(max(1, rounds))))
    return peak * (1 + min(1.0, done / max(1, rounds - 1))) / 2
