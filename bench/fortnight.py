"""Simulated: 200 volunteers train a 7B model for two weeks."""

import itertools
import random
from argparse import Namespace
from statistics import mean

from bench import report
from bench.simulator import Machine, Simulation
from potluck.updates.update_file import coded_bytes
from potluck.volunteer.pacing import Traffic
from potluck.volunteer.replica import DOWN_BITS, UP_BITS
from potluck.volunteer.rounds import Length, Rounds

_CROWD, _DAYS, _DAY_S, _PARAMETERS = 200, 14, 86400, 7 * 10**9
_STEP_TOKENS, _TOKENS_PER_S, _SPREAD = 16384, 460, 0.4  # the median, and the deviation of its logarithm
_STAY_S, _HOST_RATE = 7 * _DAY_S, 1e9 / 8
_MERGE_S, _EXCHANGE_S = 1800, 120


def run(options: Namespace) -> None:
    columns = {"None reachable": _simulate(0), "A fifth reachable": _simulate(_CROWD // 5)}
    rows = [[name, *(own[name] for own in columns.values())] for name in columns["None reachable"]]
    report.table("Simulated", ["", *columns], rows)


def _simulate(seeders: int) -> dict[str, str]:
    chance, names = random.Random(0), map(str, itertools.count())
    machines = [
        Machine(next(names), _STEP_TOKENS / _TOKENS_PER_S / chance.lognormvariate(0, _SPREAD), n < seeders)
        for n in range(_CROWD)
    ]
    for machine in machines:
        machine.exchange_s = _EXCHANGE_S

    def churn(simulation: Simulation) -> None:
        since_s = simulation.now - [0, *simulation.closed_at][-2]
        for machine in [one for one in simulation.machines if chance.random() < since_s / _STAY_S]:
            simulation.replace(machine, next(names))

    traffic = Traffic(*(coded_bytes({"": _PARAMETERS}, bits) for bits in (UP_BITS, DOWN_BITS)), _HOST_RATE, _MERGE_S)
    (simulation := Simulation(Rounds(Length(10**9)), traffic, machines, 30, churn=churn)).run(_DAYS * _DAY_S)
    totals, gaps = simulation.totals, [b - a for a, b in itertools.pairwise(simulation.closed_at)]
    return {
        "Accepted tokens": f"{totals['accepted_steps'] * _STEP_TOKENS / 1e9:.0f} billion",
        "Volunteers' time in them": report.against(totals["accepted_s"] / totals["present_s"], 0.85, "{:.1%}"),
        "Rounds": str(len(simulation.closed_at)),
        "Minutes between merges, mean and most": f"{mean(gaps) / 60:.0f}, {max(gaps) / 60:.0f}",
        "Rounds by which an update's base is behind": f"{totals['late_steps'] / totals['accepted_steps']:.2f}",
        "Newcomers": str(int(next(names)) - _CROWD),
        "The host, TB a day in and out": ", ".join(
            f"{totals[key] / _DAYS / 1e12:.1f}" for key in ("host_received", "host_sent")
        ),
        "A volunteer, GB a day up and down": (
            f"{totals['host_received'] / _DAYS / _CROWD / 1e9:.0f}, "
            f"{(totals['host_sent'] + totals['seeded']) / _DAYS / _CROWD / 1e9:.0f}"
        ),
        "A seeder, GB a day more up": f"{totals['seeded'] / _DAYS / seeders / 1e9:.0f}" if seeders else "",
    }
