"""One sequence in a chain, and the reuse of whatever prefix it already holds."""

import contextlib
import threading
from collections.abc import Sequence

from potluck.errors import StateLostError
from potluck.model.forward_batch import Step
from potluck.model.pipeline import Chain

_CUE_TOKENS, _WORTH_COPYING = 8, 64  # the end of a prompt, which a template may spell otherwise in the next turn


class Context:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.sequence = chain.new_sequence()
        self._held: list[int] = []
        self._epoch, self.prompt_tokens = chain.epoch, 0

    def copy(self) -> "Context":
        other = Context(self.chain)
        with contextlib.suppress(StateLostError):
            other.sequence = self.chain.fork(self.sequence)
            other.holds(self._held)
        return other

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
        self._chain, self._idle, self._lock = chain, list[Context](), threading.RLock()
        self._kept = kept if chain.takes_trees else max(1, min(kept, chain.most_rows() // 4))  # states cannot spill

    def take(self, tokens: Sequence[int]) -> Context:
        """A conversation gets its own back. A new one copies a long start that it shares with another."""
        with self._lock:
            shared = {context: context.reusable(tokens) for context in self._idle}
            own = [one for one, count in shared.items() if count >= max(1, one.prompt_tokens - _CUE_TOKENS)]
            taken = max(own or shared, key=shared.__getitem__, default=None)
            if taken is not None and (own or self._kept == 1):
                self._idle.remove(taken)
            else:
                taken = taken.copy() if taken and shared[taken] >= _WORTH_COPYING else Context(self._chain)
        taken.prompt_tokens = len(tokens)
        return taken

    def retire(self, context: Context) -> None:
        with self._lock:
            idle, most_tokens = self._idle, self._chain.most_held_tokens() // 4
            idle.append(context) if len(context) else context.free()
            while len(idle) > self._kept or (len(idle) > 1 and sum(map(len, idle)) > most_tokens):
                idle.pop(0).free()
