"""How long a round is, how far volunteers run ahead, and whom the host serves itself. Pure functions of rates."""

import math
from dataclasses import dataclass

HOME_UP_RATE, HOME_DOWN_RATE = 20e6 / 8, 100e6 / 8  # assumed of a link that has not been measured
LONGEST_S, GRACE = 7200.0, 0.2  # of a round; and the share of one that the slower get after a third have finished
MOST_VOLUNTEERS, MOST_STEPS = 1024, 100_000
_LEAST_STEPS, _LEAST_ROUNDS = 15, 20
_EXCHANGES_A_ROUND, _MOST_CARRIED = 4, 8
_SHORT_WAIT_S = 10.0
RECEIVING, SENDING = 64, 24  # the host's transfers at once: enough for home links to fill 1 Gbit/s
SNAPSHOT_EVERY = 8  # rounds, whose merged updates are as large as one snapshot
RATE_FACTOR = 2  # of the default rate of one machine, whose noise nothing averages out
FIRST_SEEDERS = 6  # that get a merged update from the host, and pass it to the other seeders too


@dataclass(frozen=True)
class Traffic:
    """One volunteer's bytes in a round, and what the host can do."""

    up_bytes: int
    down_bytes: int
    host_rate: float = HOME_UP_RATE  # each way
    merge_s: float = 0.0

    def carried(self, seeder_rate: float = HOME_UP_RATE) -> int:
        """The volunteers that one seeder serves, in a third of the longest round."""
        return min(_MOST_CARRIED, int(seeder_rate * LONGEST_S / 3 / self.down_bytes))

    def direct(self, crowd: int, seeders: int) -> int:
        """The volunteers that the host serves itself, seeders first."""
        first = min(seeders, FIRST_SEEDERS) if self.carried() * FIRST_SEEDERS >= 2 * seeders else seeders
        return min(crowd, max(first, crowd - seeders * self.carried()))

    def exchange_s(self, crowd: int, seeders: int) -> float:
        """From the end of a round's steps until everyone has its merged update."""
        direct = self.direct(crowd, seeders)
        up_s = self.up_bytes * max(1 / HOME_UP_RATE, crowd / self.host_rate)
        down_s = self.down_bytes * max(1 / HOME_DOWN_RATE, direct / self.host_rate)
        return up_s + self.merge_s + down_s + self.down_bytes * (crowd - direct) / max(1, seeders) / HOME_UP_RATE


def round_steps(exchange_s: float, step_s: float, run_steps: int) -> int:
    """Long enough that the exchange is a small part, but so that a run has enough rounds. 0 is an unknown `step_s`."""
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
    """It rises from half to all of its peak. A short run has no time to gain back what momentum overshoots."""
    peak = max(0.0, min(0.8, 1 - 3.1 / math.sqrt(max(1, rounds))))
    return peak * (1 + min(1.0, done / max(1, rounds - 1))) / 2
