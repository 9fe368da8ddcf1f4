"""Streaming DiLoCo: each round carries one fragment of the model, so that rounds are shorter and results come sooner.

A fragment is whole tensors, from every layer. As many rounds as there are fragments make a *cycle*. The host and the
volunteers each cut the model by themselves, so the cut is part of the protocol.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from potluck.updates.flat_params import Sizes
from potluck.volunteer.slices import Ranges

_LAYER = re.compile(r"\D*\d+\.")


@dataclass(frozen=True)
class Fragments:
    """In its methods, None for a fragment's number or for ranges stands for the whole model."""

    moving: Sizes
    count: int = 1

    def sizes(self, number: int | None) -> Sizes:
        return self.moving if number is None else self._cut[number]

    def sent(self, trained: Ranges | None, number: int | None) -> Ranges | None:
        """What an update has of a slice. If the fragment has none of it, its smallest tensor goes out of turn."""
        if number is None:
            return trained
        if trained is None:
            trained = {name: range(size) for name, size in self.moving.items()}
        own = {name: values for name, values in trained.items() if name in self._cut[number]}
        return own or dict([min(trained.items(), key=lambda item: len(item[1]))])

    @cached_property
    def _cut(self) -> list[Sizes]:
        """Each layer in even parts, of which the largest goes to the fragment that has the least so far."""
        layers = defaultdict(list)
        for name in self.moving:
            layer = _LAYER.match(name)
            layers[layer and layer.group()].append(name)
        fragments: list[list[str]] = [[] for _ in range(self.count)]
        loads = [0] * self.count
        for names in layers.values():
            emptiest = sorted(range(self.count), key=loads.__getitem__)
            for number, part in zip(emptiest, self._even_parts(names), strict=True):
                fragments[number] += part
                loads[number] += self._values(part)
        return [{name: size for name, size in self.moving.items() if name in own} for own in map(set, fragments)]

    def _even_parts(self, names: list[str]) -> list[list[str]]:
        """The largest first."""
        parts: list[list[str]] = [[] for _ in range(self.count)]
        for name in sorted(names, key=self.moving.__getitem__, reverse=True):
            min(parts, key=self._values).append(name)
        return sorted(parts, key=self._values, reverse=True)

    def _values(self, names: list[str]) -> int:
        return sum(map(self.moving.__getitem__, names))
