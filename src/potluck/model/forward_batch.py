"""The new tokens of one forward pass, as plain data."""

import itertools
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ForwardBatch:
    """A packed batch: each tuple has one entry for each new token.

    A sequence's tokens are numbered in the order in which they were fed: these numbers are slots. In plain text a
    token's slot is its position, and its parent is the slot before. In a tree of drafts they differ.
    """

    sequences: tuple[int, ...] = ()
    positions: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()  # slots; -1 for a sequence's first token
    lengths: tuple[int, ...] = ()  # of the whole text that the token is part of, which picks longrope's frequencies
    tentative: bool = False  # whether `keep` may take these tokens back, which costs recurrent layers a snapshot
    stand_in: bool = False  # whether to use the self-draft's weights. The name is part of the pools' protocol
    tokens: tuple[int, ...] = ()  # the ids, which the pipeline adds only if layers need them

    @classmethod
    def text(cls, sequence: int, start: int, count: int, tentative: bool = False) -> "ForwardBatch":
        """`count` tokens that follow the first `start` tokens of a sequence."""
        stop = start + count
        positions, parents = tuple(range(start, stop)), tuple(range(start - 1, stop - 1))
        return cls((sequence,) * count, positions, parents, (stop,) * count, tentative)

    def __len__(self) -> int:
        return len(self.sequences)

    def __add__(self, other: "ForwardBatch") -> "ForwardBatch":
        return ForwardBatch(
            self.sequences + other.sequences,
            self.positions + other.positions,
            self.parents + other.parents,
            self.lengths + other.lengths,
            self.tentative or other.tentative,
            self.stand_in or other.stand_in,
            self.tokens + other.tokens,
        )

    def __getitem__(self, span: slice) -> "ForwardBatch":
        return replace(
            self,
            sequences=self.sequences[span],
            positions=self.positions[span],
            parents=self.parents[span],
            lengths=self.lengths[span],
            tokens=self.tokens[span],
        )

    def runs(self) -> list[tuple[int, slice]]:
        """Each stretch of tokens that belong to one sequence, with that sequence."""
        runs, start = [], 0
        for sequence, tokens in itertools.groupby(self.sequences):
            stop = start + len(list(tokens))
            runs.append((sequence, slice(start, stop)))
            start = stop
        return runs
