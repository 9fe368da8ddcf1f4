"""The cost model: how long a pass takes, and which link sets its pace. Every decision and prediction rests on it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal

from potluck.planner.model_info import LayerInfo, ModelInfo
from potluck.units import MIB

Link = Literal["disk", "ram", "vram", "pcie", "compute", "network"]
USUAL_CALL_S = 2e-5
_FUSED_CALLS, _STOCK_CALLS, _OUTSIDE_CALLS = 12, 50, 40  # a layer's overhead, in calls of the smallest matmul
TILE_CALLS = 5  # the same for a tile that comes from the disk or goes there
_OVERLAP = 2.0  # the norm in which overlapping times add up: reading takes some of the cores, and has gaps


@dataclass(frozen=True)
class Processor:
    room_bytes: int  # for weights and the KV cache
    memory_rate: float  # bytes of weights a second, for one token
    flops: float
    link_rate: float  # bytes a second from the tier below: the disk for the CPU, RAM for a card
    call_s: float = USUAL_CALL_S  # the time of the smallest matmul
    read_bytes: float = 16 * MIB  # of each read from the disk


@dataclass(frozen=True)
class Disk:
    read_rate: float
    write_rate: float  # 0 if nothing can spill
    read_s: float = 1e-4  # what each read takes beside its bytes

    def rate(self, tile_bytes: int) -> float:
        return 1 / (1 / self.read_rate + self.read_s / tile_bytes)


@dataclass(frozen=True)
class Hardware:
    """A machine's rates, for one format of weights, and the free bytes that the process itself leaves."""

    cpu: Processor  # or an accelerator that shares its RAM
    cards: tuple[Processor, ...]
    disk: Disk
    accelerated: bool

    @property
    def rooms(self) -> list[int]:
        return [one.room_bytes for one in (self.cpu, *self.cards)]


@dataclass(frozen=True)
class Cost:
    """Seconds, by the link that they are spent waiting for."""

    waits: Mapping[Link, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.waits.values())

    @property
    def limited_by(self) -> Link:
        return max(self.waits, key=self.waits.__getitem__)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(dict(Counter(self.waits) + Counter(other.waits)))

    def __mul__(self, times: float) -> "Cost":
        return Cost({link: seconds * times for link, seconds in self.waits.items()})


def slowest(*costs: Cost) -> Cost:
    return max(costs, key=lambda cost: cost.seconds)


def overlapped(moving: Cost, computing: Cost) -> Cost:
    seconds = (moving.seconds**_OVERLAP + computing.seconds**_OVERLAP) ** (1 / _OVERLAP)
    longer = slowest(moving, computing)
    return longer * (seconds / longer.seconds) if seconds else longer


@dataclass(frozen=True)
class Load:
    """Some layers, with the KV cache that they hold."""

    dense_bytes: float
    expert_bytes: float
    chosen_bytes: float  # of the experts, by one token
    weights: float  # that one token is multiplied by
    kv_bytes: float
    attended: float  # the values that one token's attention multiplies
    fused_calls: float
    stock_calls: float

    @classmethod
    def of(cls, info: ModelInfo, layers: Sequence[LayerInfo], context: int, head: bool = False) -> "Load":
        parts = [*layers, info.head] if head else layers
        experts = sum(part.expert_bytes for part in parts)
        dense = sum(part.paged_bytes for part in parts) - experts
        chosen = sum(part.active_bytes for part in parts) - dense
        weights = sum(part.weights or part.active_bytes / info.format.value_bytes for part in parts)
        cached = context * sum(not layer.recurrent for layer in layers)
        outside = _OUTSIDE_CALLS if head else 0
        stock = len(layers) * _STOCK_CALLS + outside
        fused = len(layers) * _FUSED_CALLS + outside if info.fused else stock
        return cls(dense, experts, chosen, weights, cached * info.kv_bytes, cached * 2 * info.width, fused, stock)

    @property
    def size_bytes(self) -> float:
        return self.dense_bytes + self.expert_bytes + self.kv_bytes

    def part(self, share: float) -> "Load":
        return Load(*(share * value for value in astuple(self)))

    def used_beyond(self, room_bytes: float, tokens: int) -> float:
        """What a pass uses of the bytes that do not fit. Experts go first, and are taken as equally likely."""
        out_bytes = max(0.0, self.size_bytes - max(0, room_bytes))
        experts = min(out_bytes, self.expert_bytes)
        return out_bytes - experts * (1 - self.chosen_bytes / max(1, self.expert_bytes)) ** tokens


def pass_cost(load: Load, cpu: Processor, card: Processor | None = None, tokens: int = 1) -> Cost:
    """A forward pass on the CPU or on `card`, with what does not fit coming from the tiers below."""
    processor = card or cpu
    above_bytes = max(0, card.room_bytes) if card else 0
    paged_bytes = load.used_beyond(above_bytes + max(0, cpu.room_bytes), tokens)
    moving = Cost({"disk": paged_bytes / cpu.link_rate})
    if card:
        moving = slowest(moving, Cost({"pcie": load.used_beyond(above_bytes, tokens) / card.link_rate}))
    reading = Cost({"vram" if card else "ram": load.used_beyond(0, tokens) / processor.memory_rate})
    multiplying = Cost({"compute": 2 * tokens * (load.weights + load.attended) / processor.flops})
    calls = Cost({"compute": (load.stock_calls if card else load.fused_calls) * processor.call_s})
    fetching = Cost({"disk": paged_bytes / cpu.read_bytes * TILE_CALLS * cpu.call_s})
    return overlapped(moving, slowest(reading, multiplying) + calls + fetching)


def hop_cost(width: int, tokens: int, round_trip_s: float, link_rate: float) -> Cost:
    """Sending activations to the next machine. `round_trip_s` is its own to the host, which may forward them."""
    return Cost({"network": round_trip_s + 4 * width * tokens / link_rate})
