"""Simulated: 200 volunteers train a 7B model for two weeks."""

import itertools
import random
from argparse import Namespace
from dataclasses import replace
from statistics import mean

from bench import report
from bench.simulator import Costs, Machine, Simulation
from potluck.updates.update_file import coded_bytes
from potluck.volunteer.pacing import HOME_DOWN_RATE, HOME_UP_RATE, Traffic, fragments_for
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Length

_CROWD, _DAYS, _DAY_S, PARAMETERS = 200, 14, 86400, 7 * 10**9
_STEP_TOKENS, _TOKENS_PER_S, _SPREAD = 16384, 460, 0.4  # the median, and the deviation of its logarithm
_STAY_S, _MBIT = 7 * _DAY_S, 1e6 / 8
EXCHANGE_S, _TICK_S = 120, 60  # both for the whole model
_MERGE_S, _FIXED_MERGE_S = 1800, 360  # and the part of it that a fragment takes too
COSTS = Costs(batch_bytes=4 * _STEP_TOKENS, list_rate=54e6, read_rate=158e6, encode_rate=10e6, fold_s=120, room=14)
_CASES = {  # the volunteers that are reachable, the host's Mbit/s down and up, what links give of that, and fragments
    "A fifth reachable": (_CROWD // 5, 200, 200),
    "With no fragments": (_CROWD // 5, 200, 200, 1, 1),
    "Links a fifth slower": (_CROWD // 5, 200, 200, 0.8),
    "The host on 500/40": (_CROWD // 5, 500, 40),
    "None reachable": (0, 200, 200),
}


def run(options: Namespace) -> None:
    columns = {name: simulate(*case) for name, case in _CASES.items()}
    rows = [[name, *(own[name] for own in columns.values())] for name in columns["None reachable"]]
    report.table("Simulated", ["", *columns], rows)


def simulate(
    seeders: int, down_mbit: int, up_mbit: int, share: float = 1, fragments: int = 0, days: float = _DAYS
) -> dict[str, str]:
    fragments = fragments or fragments_for(coded_bytes({"": PARAMETERS}, UP_BITS))
    chance, names = random.Random(0), map(str, itertools.count())
    speeds = [_TOKENS_PER_S * chance.lognormvariate(0, _SPREAD) for _ in range(_CROWD)]
    rates = share * HOME_UP_RATE, share * HOME_DOWN_RATE
    machines = [
        Machine(next(names), _STEP_TOKENS / speed, number < seeders, *rates, EXCHANGE_S / fragments)
        for number, speed in enumerate(speeds)
    ]
    sizes = (coded_bytes({"": PARAMETERS}, bits) for bits in (UP_BITS, DOWN_BITS))
    merge_s = _FIXED_MERGE_S + (_MERGE_S - _FIXED_MERGE_S) / fragments
    traffic = Traffic(*sizes, share * up_mbit * _MBIT, merge_s).in_fragments(fragments)
    rounds, costs = Rounds(Length(10**9, fragments=fragments)), replace(COSTS, room=fragments * COSTS.room)
    down_rate = share * down_mbit * _MBIT
    simulation = Simulation(rounds, traffic, machines, _TICK_S / fragments, host_down_rate=down_rate, costs=costs)
    while simulation.now < days * _DAY_S:
        simulation.run(min(days * _DAY_S, simulation.now + chance.expovariate(_CROWD / _STAY_S)))
        simulation.replace(chance.choice(machines), next(names))
    totals, gaps = simulation.totals, [b - a for a, b in itertools.pairwise(simulation.closed_at)]
    exchange, wait_s = traffic.exchange(_CROWD, seeders), totals["result_wait_s"] / totals["results"]

    def daily_gb(count: int, *keys: str) -> str:
        return f"{sum(totals[key] for key in keys) / days / count / 1e9:,.0f}" if count else ""

    return {
        "Volunteers' time in accepted training": report.against(
            totals["accepted_s"] / totals["present_s"], 0.9, "{:.1%}"
        ),
        "Accepted tokens": f"{totals['accepted_steps'] * _STEP_TOKENS / 1e9:.0f} billion",
        "Rounds": str(len(simulation.closed_at)),
        "Hours between merges, mean and most": f"{mean(gaps) / 3600:.1f}, {max(gaps) / 3600:.1f}",
        "Steps in a round, mean": f"{totals['accepted_steps'] / totals['updates']:.0f}",
        "Minutes from sending an update to having its result": f"{wait_s / 60:.0f}",
        "The same, in rounds": f"{wait_s / mean(gaps):.2f}",
        "Members of a group, as planned": str(exchange.group_size),
        "Bits a parameter down": str(exchange.down_bits),
        "Groups, and those that failed": f"{totals['groups'] + totals['failed_groups']}, {totals['failed_groups']}",
        "Newcomers": str(int(next(names)) - _CROWD - 1),
        "The host, GB a day in": daily_gb(1, "volunteers_sent", "mergers_sent"),
        "The host, GB a day out": daily_gb(1, "host_sent", "data_sent"),
        "A volunteer, GB a day up": daily_gb(_CROWD, "volunteers_sent", "gathered"),
        "A volunteer, GB a day down": daily_gb(_CROWD, "host_sent", "data_sent", "seeded"),
        "A reachable one, GB a day more up": daily_gb(seeders, "seeded", "mergers_sent"),
        "A reachable one, GB a day more down": daily_gb(seeders, "gathered"),
    }
