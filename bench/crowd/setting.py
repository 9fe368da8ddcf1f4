"""One run of a crowd: who is in it, how its updates travel, and what it trains on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bench.crowd.cargo import Cargo
from bench.crowd.tiny_llama import Corpus, TinyLlama
from potluck.volunteer.dealing import deal_slices
from potluck.volunteer.fragments import Fragments
from potluck.volunteer.outer_rules import DampedNesterov, momentum_share
from potluck.volunteer.slices import Ranges, Unit, Units

STEPS, BATCH = 1080, 4
WARMUP = 0.015  # of the steps, as the default of 500 would be in the fortnight
_PROBED_BATCHES = 4  # as on a real host


class Timing(NamedTuple):
    fragments: int
    rounds: int
    late: float  # the rounds from sending an update to having its result


STREAMED, UNSTREAMED = Timing(4, 448, 1.2), Timing(1, 72, 0.6)  # as in the simulated fortnight


def model_for(corpus: Corpus, is_wide: bool = False) -> TinyLlama:
    """The rules were tuned on the narrow one. The wide one has three times its parameters."""
    return TinyLlama(corpus.vocabulary, width=32, layers=2, hidden=96) if is_wide else TinyLlama(corpus.vocabulary)


@dataclass(frozen=True)
class Setting:
    corpus: Corpus
    seed: int
    volunteers: int
    timing: Timing = STREAMED
    share: float = 1.0  # of the model, that each volunteer trains
    group_size: int = 1
    down_bits: int = 4
    attacks: tuple[str, ...] = ()  # of the last few volunteers, who also lie when they merge for a group
    steps: int = STEPS
    batch: int = BATCH
    is_wide: bool = False

    @cached_property
    def model(self) -> TinyLlama:
        return model_for(self.corpus, self.is_wide)

    @cached_property
    def fragments(self) -> Fragments:
        return Fragments(self.model.sizes, self.timing.fragments)

    def step_at(self, rounds: float) -> int:
        """The nearest whole step to this moment."""
        return round(rounds * self.steps / self.timing.rounds)

    def steps_in(self, round: int) -> int:
        return self.step_at(round + 1) - self.step_at(round)

    def fragment_of(self, round: int) -> int | None:
        is_whole = self.timing.fragments == 1 or round == self.timing.rounds - 1
        return None if is_whole else round % self.timing.fragments

    def rule_for(self, round: int) -> DampedNesterov:
        fragments = self.timing.fragments
        shares = {name: momentum_share("norm" not in name, ".layers." in name) for name in self.model.sizes}
        return DampedNesterov.for_cycle(round / fragments, self.timing.rounds / fragments, shares)

    @property
    def probed(self) -> np.ndarray:
        """The examples on which the host scores updates."""
        return self.corpus.held_out[: _PROBED_BATCHES * self.batch]

    @cached_property
    def slices(self) -> list[Ranges | None]:
        """Nobody leaves, so each volunteer keeps the slice that it is dealt first."""
        sizes = self.model.sizes
        whole = {name: range(size) for name, size in sizes.items()}
        ends = Unit({name: own for name, own in whole.items() if ".layers." not in name}, range(0), has_ends=True)
        layers = [
            Unit({name: own for name, own in whole.items() if f".layers.{n}." in name}, range(n, n + 1))
            for n in range(self.model.layers)
        ]
        units = Units(sizes, (ends, *layers))
        return [units.ranges(one) for one in deal_slices(units.sizes, [self.share] * self.volunteers, seed=self.seed)]

    def cargo(self, round: int) -> Cargo:
        return self._cargoes[self.fragment_of(round)]

    @cached_property
    def _cargoes(self) -> dict[int | None, Cargo]:
        return {
            number: Cargo(self.model, [self.fragments.sent(ranges, number) for ranges in self.slices])
            for number in (None, *range(self.timing.fragments))
        }

    @property
    def sum_bits(self) -> int:
        """Of a group's sum. A real host takes 2 bits from eight groups on."""
        return 2 if self.volunteers >= 8 * self.group_size else 4

    def groups(self, round: int) -> list[list[int]]:
        """Volunteers with the same slice, in an order of arrival that differs from round to round."""
        by_slice: dict[tuple[str, ...], list[int]] = {}
        for volunteer in np.random.default_rng([self.seed, round]).permutation(self.volunteers).tolist():
            by_slice.setdefault(tuple(self.slices[volunteer] or ()), []).append(volunteer)
        size = self.group_size
        return [own[first : first + size] for own in by_slice.values() for first in range(0, len(own), size)]
