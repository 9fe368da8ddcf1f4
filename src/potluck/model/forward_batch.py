"""The new tokens of one forward pass, as plain data."""

import itertools
from collections.abc import Sequence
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
    firm: tuple[int, ...] = ()  # the sequences of a tentative batch whose tokens will all stay

    @classmethod
    def text(cls, sequence: int, start: int, count: int, tentative: bool = False, length: int = 0) -> "ForwardBatch":
        """`count` tokens that follow the first `start` of a sequence. They end its text, unless that has a `length`."""
        stop = start + count
        positions, parents = tuple(range(start, stop)), tuple(range(start - 1, stop - 1))
        return cls((sequence,) * count, positions, parents, (length or stop,) * count, tentative)

    @classmethod
    def join(cls, batches: Sequence["ForwardBatch"]) -> "ForwardBatch":
        """One batch of several, in which a sequence is tentative if it is in any of them."""
        if len(batches) == 1:
            return batches[0]
        sequences = tuple(itertools.chain(*(batch.sequences for batch in batches)))
        tentative = set().union(*(batch.tentative_sequences() for batch in batches))
        return cls(
            sequences,
            tuple(itertools.chain(*(batch.positions for batch in batches))),
            tuple(itertools.chain(*(batch.parents for batch in batches))),
            tuple(itertools.chain(*(batch.lengths for batch in batches))),
            bool(tentative),
            any(batch.stand_in for batch in batches),
            tuple(itertools.chain(*(batch.tokens for batch in batches))),
            tuple(sorted(set(sequences) - tentative)) if tentative else (),
        )

    def __len__(self) -> int:
        return len(self.sequences)

    def __add__(self, other: "ForwardBatch") -> "ForwardBatch":
        return self.join([self, other])

    def __getitem__(self, span: slice) -> "ForwardBatch":
        return replace(
            self,
            sequences=self.sequences[span],
            positions=self.positions[span],
            parents=self.parents[span],
            lengths=self.lengths[span],
            tokens=self.tokens[span],
        )

    def tentative_sequences(self) -> set[int]:
        return set(self.sequences).difference(self.firm) if self.tentative else set()

    def runs(self) -> list[tuple[int, slice]]:
        """Each stretch of tokens that belong to one sequence, with that sequence."""
        runs, start = [], 0
        for sequence, tokens in itertools.groupby(self.sequences):
            stop = start + len(list(tokens))
            runs.append((sequence, slice(start, stop)))
            start = stop
        return runs
