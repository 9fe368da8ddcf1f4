"""What the simulator's parts share: the machines, the clock, and the host's real decisions."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.simulator.links import Process, Transfer
from potluck.volunteer.pacing import HOME_DOWN_RATE, HOME_UP_RATE, RECEIVING, Exchange, Traffic
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.tasks import Round, Task


@dataclass(eq=False)
class Machine:
    name: str
    step_s: float
    seeds: bool = False
    up_rate: float = HOME_UP_RATE
    down_rate: float = HOME_DOWN_RATE
    exchange_s: float = 0.0  # that writing an update, or taking one in, keeps it from training
    version: int = -1  # of the base under its weights; none at first
    fetched: int = -1
    first: int = 0  # the version that it began from
    started: bool = False
    gone: bool = False
    task: Task | None = None
    round: Round | None = None
    done: int = 0
    busy_s: float = 0.0
    has_data: bool = True
    sending: Task | None = None
    sent_at: dict[int, float] = field(default_factory=dict)  # by round, of the updates whose results it lacks
    fetching: tuple[int, Transfer] | None = None  # a merged update, by its version


@dataclass(eq=False)
class Host:
    up_rate: float
    down_rate: float


@dataclass(frozen=True)
class Costs:
    """What the work around an exchange takes. Rates are in bytes of a 2-bit update a second."""

    batch_bytes: int = 0
    list_rate: float = float("inf")  # of making an update's listing
    read_rate: float = float("inf")  # of adding an update to a sum, of scoring it, or of checking a sum
    encode_rate: float = float("inf")
    fold_s: float = 0.0  # that the host takes to add what waits to its running sum, beside reading each file
    room: int = RECEIVING * 1024  # the updates that may be arriving or waiting on the host's disk


@dataclass
class World:
    rounds: Rounds
    traffic: Traffic
    machines: list[Machine]
    host: Host
    costs: Costs
    now: float = 0.0
    seeders: list[Machine] = field(default_factory=list)  # in the order in which they became ready
    totals: Counter = field(default_factory=Counter)
    processes: list[tuple[Machine | None, Process]] = field(default_factory=list)  # each with the machine that it needs

    def __post_init__(self) -> None:
        self._plans: dict[tuple[int, int], Exchange] = {}

    def exchange(self) -> Exchange:
        counts = len(self.machines), len(self.seeders)
        if counts not in self._plans:
            self._plans[counts] = self.traffic.exchange(*counts)
        return self._plans[counts]

    def pause(self, seconds: float) -> Process:
        end = self.now + seconds
        yield from until(lambda: self.now >= end)


def until(condition: Callable[[], object]) -> Process:
    while not condition():
        yield ()
