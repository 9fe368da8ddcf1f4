"""The host's checkpoint, in the run's `state` folder. Replacing `crowd.json` is what commits a round."""

import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from potluck.cache import read_versioned, write_whole
from potluck.errors import UsageError
from potluck.volunteer.messages import KEPT_GENERATIONS, Generation
from potluck.volunteer.outer_step import OuterState
from potluck.volunteer.pacing import SNAPSHOT_EVERY
from potluck.volunteer.rounds import Rounds
from potluck.volunteer.update_filter import Verdict

VERSION, _RELEASED_VERSION = 2, 1
_FILE, _ADVICE = "crowd.json", "Start a new run from the model in `latest`, with another --out"


@dataclass
class Totals:
    tasks: int = 0
    data_bytes: int = 0
    deliveries: int = 0
    up_bytes: int = 0
    merged_sends: int = 0
    merged_bytes: int = 0
    sent_bytes: int = 0  # of bases and merged updates
    received_bytes: int = 0  # of updates, sums and audits


@dataclass(frozen=True)
class GroupSum:
    """Where a task's update waits if it came in its group's weighted mean."""

    file: str
    verdict: Verdict
    gain: float
    round: int  # that the verdict was for. In a later one, the update is staler


@dataclass
class HostState:
    rounds: Rounds
    generations: list[Generation]  # the latest few
    seed: int = field(default_factory=lambda: secrets.randbits(62))
    clock_s: float = 0.0  # which runs only while the host does
    began_s: float | None = None
    merge_s: float = 0.0
    metrics_bytes: int = 0
    totals: Totals = field(default_factory=Totals)
    outer: OuterState = field(default_factory=OuterState)
    sums: dict[str, GroupSum] = field(default_factory=dict)  # by task
    version: int = VERSION  # of the format that the run began with. Every later field has a default

    @classmethod
    def read(cls, state: Path) -> "HostState | None":
        if not (path := state / _FILE).exists():
            return None
        try:
            fields = read_versioned(path, _RELEASED_VERSION, _ADVICE)
        except UsageError:
            fields = read_versioned(path, VERSION, _ADVICE)
        try:
            return _SHAPE.validate_python(fields)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise UsageError(f"{path} is damaged at {place}. {_ADVICE}.") from error

    @property
    def is_released(self) -> bool:
        """Whether potluck 0.1.0 began the run, which then keeps that version's way of training."""
        return self.version == _RELEASED_VERSION

    @property
    def both_factors(self) -> bool:
        """Whether LoRA's A is trained. A run that potluck 0.1.0 began goes on with it frozen."""
        return not self.is_released

    @property
    def snapshot_every(self) -> int:
        """In rounds."""
        return SNAPSHOT_EVERY * self.rounds.length.fragments

    def write(self, state: Path) -> None:
        text = json.dumps({"version": self.version} | _SHAPE.dump_python(self, mode="json"))
        write_whole(state / _FILE, text, durable=True, private=True)

    def add(self, generation: Generation, kept: int = KEPT_GENERATIONS) -> None:
        self.generations = [*self.generations, generation][-kept:]

    def keep_latest(self, count: int) -> None:
        self.generations = self.generations[-count:]

    def since_snapshot(self) -> list[Generation]:
        """The generations from the latest snapshot on."""
        return self.generations[-1 - self.generations[-1].version % self.snapshot_every :]

    def way(self, names: tuple[str, ...]) -> tuple[Generation, ...]:
        """The generations from the latest base in `names`, or else from the first base, or else from a snapshot."""
        starts = [at for at, one in enumerate(self.generations) if one.base.name in names]
        if not starts and self.generations[0].version:  # the first base, which needs no download, is too far back
            starts = [at for at, one in enumerate(self.generations) if not one.version % self.snapshot_every]
        return tuple(self.generations[max(starts, default=0) :])

    def blobs(self) -> set[str]:
        """The names of the blobs that a `way` may need."""
        snapshots = [one.base for one in self.generations if not one.version % self.snapshot_every][-2:]
        merged = [one.merged for one in self.generations[1:] if one.merged]
        first = [one.base for one in self.generations if one.version == 0]
        return {blob.name for blob in (*first, *snapshots, *merged)}


_SHAPE = TypeAdapter(HostState)
