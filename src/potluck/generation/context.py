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

    def __len__(self) -> int:
        return len(self._held)

    def catch_up(self, tokens: Sequence[int]) -> tuple[list[int], Step]:
        """What to feed to get the logits after `tokens`. Nothing counts as held again until `holds` is called."""
        start, held, self._held = self.reusable(tokens), self._held, []
        if start < len(held) or not start:
            start = self.chain.keep(self.sequence, range(start))
        return list(tokens[start:]), Step.text(self.sequence, start, len(tokens) - start)

    def holds(self, tokens: Sequence[int]) -> None:
        self._held, self._epoch = list(tokens), self.chain.epoch

    def free(self) -> None:
        self._held = []
        self.chain.free(self.sequence)

    def reusable(self, tokens: Sequence[int]) -> int:
        held, switch = self._held, self.chain.rope_switch
        if self._epoch != self.chain.epoch:
            return 0
        if switch and (len(held) > switch) != (len(tokens) > switch):
            return 0  # every position's frequencies change
        limit = min(len(held), len(tokens) - 1)
        if held[:limit] == tokens[:limit]:
            return limit
        return next(index for index in range(limit) if held[index] != tokens[index])


class Contexts:
    """Those of finished answers, the oldest first."""

    def __init__(self, chain: Chain, kept: int) -> None:
        self._chain, self._kept, self._idle = chain, kept, list[Context]()

    def take(self, tokens: Sequence[int]) -> Context:
        """One that shares only a template's start is left to its own conversation, while there is room for another."""
        fitting = [context for context in self._idle if 2 * context.reusable(tokens) >= len(context)]
        if not fitting and len(self._idle) < self._kept:
            return Context(self._chain)
        self._idle.remove(taken := max(fitting or self._idle[:1], key=lambda context: context.reusable(tokens)))
        return taken

    def retire(self, context: Context) -> None:
        idle, most_tokens = self._idle, self._chain.most_held_tokens() // 4
        idle.append(context)
        while len(idle) > self._kept or (len(idle) > 1 and sum(map(len, idle)) > most_tokens):
            idle.pop(0).free()
