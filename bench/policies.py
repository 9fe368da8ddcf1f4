"""Cache policies for experts, replayed on Granite's routing beside Belady's, which knows the future."""

from argparse import Namespace
from collections.abc import Callable

import numpy as np

from bench import report, traces
from potluck.memory.expert_use import DECAY, ExpertUse
from potluck.memory.popularity import Policy, Popularity

CAPACITIES = (64, 128, 256, 384, 576)  # of its 768 experts
TREES = (2, 3, 6, 16)  # tokens in a pass
_TREE_CAPACITY = 128
# A policy sees a token's number, a layer and its choices. It returns a function that ranks experts for eviction.
Ranking = Callable[[np.ndarray], np.ndarray]
Step = Callable[[int, int, np.ndarray], Ranking]


def run(_: Namespace) -> None:
    for title, texts in ("the texts that chose the policy", traces.FITTED), ("other texts", traces.HELD_OUT):
        recorded = list(traces.record(texts).values())
        experts, choices = recorded[0].experts, np.concatenate([trace.choices for trace in recorded])
        numbered = choices + experts * np.arange(choices.shape[1])[:, None]
        rows = [
            [name, *(f"{missed(numbered, experts, capacity) / choices.size:.1%}" for capacity in CAPACITIES)]
            for name, missed in POLICIES.items()
        ]
        report.table(f"Choices that miss, by experts held, on {title}", ["Policy", *map(str, CAPACITIES)], rows)
        guesses = np.concatenate([trace.guesses for trace in recorded])
        right = (guesses[:, 1:, :, None] == choices[:, 1:, None]).any(-1).mean((0, 1))
        print("\nGuesses from the layer before that are right, by rank:", ", ".join(f"{one:.0%}" for one in right))
        _report_trees(numbered, experts)


def replay(numbered: np.ndarray, experts: int, capacity: int, step: Step, tokens: int = 1) -> int:
    """The misses of passes of this many tokens, if every miss evicts the resident that `step` ranks highest."""
    resident, misses = np.zeros(experts * numbered.shape[1], bool), 0
    for token in range(0, len(numbered), tokens):
        for layer, chosen in enumerate(numbered[token : token + tokens].swapaxes(0, 1)):
            rank, used = step(token, layer, chosen.ravel()), np.unique(chosen)
            misses += len(used) - resident[used].sum()
            resident[used] = False
            others = np.flatnonzero(resident)
            if (excess := len(others) + len(used) - capacity) > 0:
                resident[others[np.argpartition(-rank(others), excess - 1)[:excess]]] = False
            resident[used] = True
    return int(misses)


def _lru(numbered: np.ndarray, experts: int, capacity: int) -> int:
    layers = numbered.shape[1]
    used_at = np.zeros(experts * layers)

    def step(token: int, layer: int, chosen: np.ndarray) -> Ranking:
        used_at[chosen] = token * layers + layer
        return lambda others: -used_at[others]

    return replay(numbered, experts, capacity, step)


def _lfu(decay: float) -> Callable[[np.ndarray, int, int], int]:
    def missed(numbered: np.ndarray, experts: int, capacity: int) -> int:
        uses = np.zeros(experts * numbered.shape[1])

        def step(token: int, layer: int, chosen: np.ndarray) -> Ranking:
            uses[layer * experts : (layer + 1) * experts] *= decay
            uses[chosen] += 1
            return lambda others: -uses[others]

        return replay(numbered, experts, capacity, step)

    return missed


def _admitting(numbered: np.ndarray, experts: int, capacity: int) -> int:
    """An expert stays only if it is half a use ahead of another. The rest pass through a ring for one token's."""
    resident = set(np.linspace(0, experts * numbered.shape[1] - 1, capacity - numbered.shape[2]).astype(int).tolist())
    popularity, misses = Popularity(lambda: resident, lambda _: 1, Policy(0.5, 1.0, 64)), 0
    for chosen in numbered.reshape(-1, numbered.shape[2]).tolist():
        popularity.record((expert, 1.0) for expert in chosen)
        for expert in [expert for expert in chosen if expert not in resident]:
            misses += 1
            if (displaced := popularity.displaced_by(expert, chosen.__contains__)) is not None:
                resident ^= {displaced, expert}
    return misses


def _potluck(numbered: np.ndarray, experts: int, capacity: int, tokens: int = 1) -> int:
    use = ExpertUse([experts] * numbered.shape[1])

    def step(token: int, layer: int, chosen: np.ndarray) -> Ranking:
        used, counts = np.unique(chosen, return_counts=True)
        use.record(used.tolist(), (counts / tokens).tolist(), tokens)
        return use.waits

    return replay(numbered, experts, capacity, step, tokens)


def _belady(numbered: np.ndarray, experts: int, capacity: int) -> int:
    tokens, layers, _ = numbered.shape
    next_use, following = np.full(experts * layers, np.inf), np.empty(numbered.shape)
    for token in reversed(range(tokens)):
        following[token] = next_use[numbered[token]]
        next_use[numbered[token]] = token * layers + np.arange(layers)[:, None]

    def step(token: int, layer: int, chosen: np.ndarray) -> Ranking:
        next_use[chosen] = following[token, layer]
        return next_use.__getitem__

    return replay(numbered, experts, capacity, step)


def _report_trees(numbered: np.ndarray, experts: int) -> None:
    """Consecutive tokens stand for a chain of drafts."""
    tokens, _, top_k = numbered.shape
    alone = _potluck(numbered, experts, _TREE_CAPACITY) / tokens
    share = top_k / experts
    cells = []
    for size in TREES:
        misses = _potluck(numbered, experts, _TREE_CAPACITY, size) / -(-tokens // size)
        cells.append(f"{misses / alone:.2f} ({(1 - (1 - share) ** size) / share:.2f})")
    title = f"A pass's misses against one token's with {_TREE_CAPACITY} experts held, and in brackets the prediction"
    report.table(title, [f"{size} tokens" for size in TREES], [cells])


POLICIES = {
    "LRU": _lru,
    "LFU": _lfu(1.0),
    "LFU with decay and a bar to entry": _admitting,
    "LFU with decay": _lfu(DECAY),
    "potluck: that, and the order of layers": _potluck,
    "Belady": _belady,
}
