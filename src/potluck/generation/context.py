"""One sequence in a chain, and the reuse of whatever prefix it already holds."""

from collections.abc import Sequence

from potluck.model.chain import Chain
from potluck.model.step import Step


class Context:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.sequence = chain.new_sequence()
        self._held: list[int] = []
        self._epoch = chain.epoch

    def catch_up(self, tokens: Sequence[int]) -> tuple[list[int], Step]:
        """What to feed to get the logits after `tokens`. Nothing counts as held again until `holds` is called."""
        start, held, self._held = self._reusable(tokens), self._held, []
        if start < len(held) or not start:
            start = self.chain.keep(self.sequence, range(start))
        return list(tokens[start:]), Step.text(self.sequence, start, len(tokens) - start)

    def holds(self, tokens: Sequence[int]) -> None:
        self._held, self._epoch = list(tokens), self.chain.epoch

    def free(self) -> None:
        self._held = []
        self.chain.free(self.sequence)

    def _reusable(self, tokens: Sequence[int]) -> int:
        held, switch = self._held, self.chain.rope_switch
        if self._epoch != self.chain.epoch:
            return 0
        if switch and (len(held) > switch) != (len(tokens) > switch):
            return 0  # every position's frequencies change
        limit = min(len(held), len(tokens) - 1)
        if held[:limit] == tokens[:limit]:
            return limit
        return next(index for index in range(limit) if held[index] != tokens[index])
