"""DiLoCo's schedule, as pure functions of rates: inner steps in a round, overlap, and the ways up and down."""

import math
from dataclasses import dataclass, replace

from potluck.volunteer.groups.sample_size import audit_bytes

HOME_UP_RATE, HOME_DOWN_RATE = 20e6 / 8, 100e6 / 8  # assumed of a link that has not been measured
LONGEST_S, _VERY_LONGEST_S = 7200.0, 43200.0  # of a cycle; and of a round whose exchange is slow
GRACE = 0.2  # the share of a round that stragglers get after a third have finished
MOST_VOLUNTEERS, MOST_STEPS, MOST_FRAGMENTS = 1024, 100_000, 8
_FRAGMENTS, _SLOW_UPDATE_S = 4, 60.0
_LEAST_STEPS, _LEAST_CYCLES = 15, 20  # in a cycle, and in a run
_EXCHANGES_A_CYCLE, _MOST_CARRIED = 4, 8
_SHORT_WAIT_S = 10.0
_MOST_SLOWER, _FALLING = 4, 0.05  # times the planned exchange; and the share by which a measured one falls in a round
RECEIVING, SENDING = 64, 24  # the host's transfers at once: enough for home links to fill 1 Gbit/s
SEEDING = 64  # and to seeders
SNAPSHOT_EVERY = 8  # cycles, whose merged updates together are as large as one full base
RATE_FACTOR = 2  # times the default learning rate of one machine, whose noise nothing averages out
FIRST_SEEDERS = 6  # that get a merged update from the host, and pass it to the other seeders too
_CARRYING_S = 600.0
MOST_MEMBERS = 16  # of a group
_MANY_GROUPS = 8  # among which the errors of rounding their sums to 2 bits average out
_GROUPS_SAVE = 0.7  # groups are used if they take less than this share of the time
_TAKING_RATE, _ENCODING_RATE = 45e6, 10e6  # coded bytes a second that a merger's core checks and adds; and writes


@dataclass(frozen=True)
class Exchange:
    """The plan for a round's exchange: the way up to the host, its merge, and the way back down."""

    group_size: int  # 1 if updates go straight to the host
    sum_bits: int  # of a group's sum
    gather_s: float  # for a group's updates to reach their merger
    up_s: float  # for all to reach the host
    down_bits: int  # of the merged update
    direct: int  # the volunteers that the host sends it to, seeders first
    seconds: float


@dataclass(frozen=True)
class Traffic:
    """One volunteer's bytes in a round, at 2 bits up and 4 down, and the host's bandwidth and merge time."""

    up_bytes: int
    down_bytes: int
    host_rate: float = HOME_UP_RATE  # each way
    merge_s: float = 0.0
    group_size: int | None = None  # if the user has set it
    fragments: int = 1  # of which a round's bytes are one

    def in_fragments(self, count: int) -> "Traffic":
        return replace(self, up_bytes=self.up_bytes // count, down_bytes=self.down_bytes // count, fragments=count)

    def bytes_at(self, bits: int) -> int:
        return {2: self.up_bytes, 4: self.down_bytes}[bits]

    def exchange(self, volunteers: int, seeders: int) -> Exchange:
        """The merged update has 2 bits only where 4 would stretch a cycle's exchanges beyond half of LONGEST_S."""
        size = self._group_size(volunteers, seeders)
        sum_bits, gather_s, up_s = self._way_up(volunteers, seeders, size, self.host_rate)
        for down_bits in (4, 2):
            direct, down_s = self._way_down(volunteers, seeders, self.bytes_at(down_bits))
            seconds = up_s + self.merge_s + down_s
            if 2 * self.fragments * seconds <= LONGEST_S:
                break
        return Exchange(size, sum_bits, gather_s, up_s, down_bits, direct, seconds)

    def exchange_s(self, volunteers: int, seeders: int) -> float:
        """The time from the end of a round's steps until everyone has its merged update."""
        return self.exchange(volunteers, seeders).seconds

    def paced_s(self, planned_s: float, gathering_s: float) -> float:
        """The exchange to plan a round for, given what gathering the updates has really taken.

        Fragments keep the links full. If a round's updates came before the last had closed, they would find the mergers
        busy and swamp the host, and it would never catch up.
        """
        if self.fragments == 1:
            return planned_s
        return min(max(planned_s, gathering_s + self.merge_s), _MOST_SLOWER * planned_s)

    def _group_size(self, volunteers: int, seeders: int) -> int:
        """Groups must save much time, even if the host's downlink is faster than its uplink, as it is in most homes."""
        if not seeders:
            return 1
        if self.group_size:
            return self.group_size
        rate = max(self.host_rate, HOME_DOWN_RATE)
        times = {size: self._way_up(volunteers, seeders, size, rate)[2] for size in range(1, MOST_MEMBERS + 1)}
        best = min(times, key=times.__getitem__)
        return best if times[best] < _GROUPS_SAVE * times[1] - _SHORT_WAIT_S else 1

    def _way_up(self, volunteers: int, seeders: int, size: int, host_rate: float) -> tuple[int, float, float]:
        """The bits of a sum, and the times until the mergers and then the host have all updates."""
        if size == 1:
            return 4, 0.0, self.up_bytes * max(1 / HOME_UP_RATE, volunteers / host_rate)
        groups = min(seeders, -(-volunteers // size))
        members = min(volunteers, groups * size)
        bits = 2 if groups >= _MANY_GROUPS else 4
        gather_s = self.up_bytes * max(1 / HOME_UP_RATE, size / HOME_DOWN_RATE)
        sum_s = self.up_bytes * (size / _TAKING_RATE + 1 / _ENCODING_RATE)
        each_bytes = self.bytes_at(bits) + size * audit_bytes(self.up_bytes)
        grouped_s = gather_s + sum_s + each_bytes * max(1 / HOME_UP_RATE, groups / host_rate)
        all_bytes = groups * each_bytes + (volunteers - members) * self.up_bytes
        return bits, gather_s, max(grouped_s, all_bytes / host_rate)

    def _way_down(self, volunteers: int, seeders: int, size_bytes: int) -> tuple[int, float]:
        """The volunteers that the host serves itself, and the time until all are served.

        All uplinks finish together, unless seeders can spare the host more at the price of a few minutes.
        """
        even = volunteers * HOME_UP_RATE / (self.host_rate + seeders * HOME_UP_RATE)
        carried = max(even, min(_MOST_CARRIED, HOME_UP_RATE * _CARRYING_S / max(1, size_bytes)))
        direct = min(volunteers, max(min(seeders, FIRST_SEEDERS), round(volunteers - seeders * carried)))
        seeding_s = size_bytes * (volunteers - direct) / max(1, seeders) / HOME_UP_RATE
        return direct, max(seeding_s, size_bytes * max(1 / HOME_DOWN_RATE, direct / self.host_rate))


def fragments_for(update_bytes: int) -> int:
    """The default. Each round costs the host a held-out gradient, so fragments pay only if sending takes long."""
    return _FRAGMENTS if update_bytes / HOME_UP_RATE > _SLOW_UPDATE_S else 1


def lately_s(before_s: float, measured_s: float) -> float:
    """A time that rises at once and falls slowly."""
    return max(measured_s, before_s + _FALLING * (measured_s - before_s))


def longest_s(exchange_s: float, fragments: int = 1) -> float:
    """The most time that a round's steps may take.

    It grows with the exchange, so that results are at most half a cycle late, and the links keep up.
    """
    cycle_s = max(LONGEST_S, max(2, fragments) * exchange_s)
    return min(_VERY_LONGEST_S, cycle_s / fragments)


def round_steps(exchange_s: float, step_s: float, run_steps: int, fragments: int = 1) -> int:
    """Inner steps in a round: a cycle dwarfs an exchange, yet the run has enough cycles. `step_s` is 0 if unknown."""
    least = -(-_LEAST_STEPS // fragments)
    if not step_s:
        return least
    cycle_steps = min(int(max(_EXCHANGES_A_CYCLE, fragments) * exchange_s / step_s), run_steps // _LEAST_CYCLES)
    wanted = max(least, cycle_steps // fragments)
    return max(1, min(wanted, MOST_STEPS, int(longest_s(exchange_s, fragments) / step_s)))


def steps_ahead(exchange_s: float, step_s: float, steps: int, fragments: int = 1) -> int:
    """How far a volunteer trains past a round whose result it lacks. Stale steps are worth less than a short wait."""
    if fragments > 2:  # it lacks only other fragments than the one that it sends next
        return 2 * steps
    least = -(-steps // 5)
    if exchange_s < _SHORT_WAIT_S or not step_s:
        return least
    return min(2 * steps, max(least, math.ceil(2 * exchange_s / step_s)))
