"""Growing the draft trees of several sequences, in passes that they share."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from potluck.inference.request_state import RequestState
from potluck.inference.sampler import Shortlist, shortlist
from potluck.inference.speculative.controller import DraftBudget, Timing
from potluck.inference.speculative.tree import ROOT, Tree
from potluck.model.forward_batch import ForwardBatch
from potluck.model.pipeline import Pipeline

_CHILDREN = 4
_LISTED = 8  # tokens over which a node's probabilities are spread
_WIDTH, _MOST_WIDTH = 6, 32  # nodes that a drafting pass expands: for each sequence, and in all
_YIELD = 0.85  # the share of a node's probability that its children are expected to keep
_RETRY_EVERY = 16  # passes, when drafting has not been worth its time


@dataclass(eq=False)
class Growth:
    """One tree in the making. `fresh` and `batch` are its rows in the next pass, which end with its `leaves`."""

    state: RequestState
    depth: int
    tree: Tree
    fresh: Sequence[int]
    batch: ForwardBatch
    leaves: list[int] = field(default_factory=lambda: [ROOT])

    def __post_init__(self) -> None:
        self.slots = {ROOT: len(self.state.tokens) - 1}

    def can_expand(self, index: int) -> bool:
        node = self.tree.nodes[index]
        has_ended = self.state.error or node.token in self.state.end_tokens
        return index not in self.slots and node.depth < self.depth and not has_ended

    def expand(self, leaves: list[int]) -> None:
        self.leaves = leaves
        if leaves:
            self.fresh = [self.tree.nodes[index].token for index in leaves]
            self.batch = self.tree.batch(self.batch.sequences[0], len(self.state.tokens), leaves, self.slots)


class TreeBuilder:
    """Grows trees from their likeliest leaves, for as long as another drafting pass would raise the tokens a second."""

    def __init__(self, sharpness: float, self_draft: bool) -> None:
        self._sharpness, self._self_draft = sharpness, self_draft
        self._timing = Timing()
        self._skipped = 0

    def worthwhile(self, sequences: int, budget: DraftBudget) -> bool:
        """Whether one node for each sequence should pay for drafting and verifying it."""
        controller, nodes = budget.controller, min(sequences, budget.most_nodes)
        gain = _YIELD * min(1.0, controller.calibration) * nodes
        cost_s = self._timing.seconds(sequences) + budget.checking_s(0, nodes)
        pays = gain * controller.seconds(budget.rows) > budget.sequences * cost_s
        self._skipped = 0 if pays or self._skipped == _RETRY_EVERY else self._skipped + 1
        return not self._skipped

    def grow(self, pipeline: Pipeline, growths: Sequence[Growth], budget: DraftBudget) -> None:
        spent_s = 0.0
        while growing := [growth for growth in growths if growth.leaves]:
            start = time.perf_counter()
            self._add_children(pipeline, growing)
            rows, leaves = sum(len(one.fresh) for one in growing), sum(len(one.leaves) for one in growing)
            record = self._timing.record_pass if rows <= 2 * _WIDTH * len(growing) else self._timing.record_prompt
            record(rows, time.perf_counter() - start)
            spent_s += self._timing.seconds(leaves)
            chosen = self._worth_expanding(growths, budget, spent_s)
            for place, growth in enumerate(growths):
                growth.expand([node for tree, node in chosen if tree == place])

    def _add_children(self, pipeline: Pipeline, growing: Sequence[Growth]) -> None:
        target = growing[0].state.cached.pipeline
        children = _CHILDREN if pipeline.takes_trees and target.takes_trees else 1
        tokens: list[int] = []
        wanted: list[int] = []
        for growth in growing:
            tokens += growth.fresh
            wanted += range(len(tokens) - len(growth.leaves), len(tokens))
        batch = replace(ForwardBatch.join([growth.batch for growth in growing]), stand_in=self._self_draft)
        logits = pipeline.forward(tokens, batch, wanted)[:, : target.vocabulary]
        leaves = [(growth, leaf) for growth in growing for leaf in growth.leaves]
        for (growth, leaf), (best, scores) in zip(leaves, _shortlists(pipeline, logits, leaves), strict=True):
            draft_probs = (scores * self._sharpness).softmax(0).tolist()
            for token, draft_prob in zip(best[:children], draft_probs, strict=False):
                if draft_prob > 0.01:
                    growth.tree.add(token, leaf, draft_prob)

    def _worth_expanding(self, growths: Sequence[Growth], budget: DraftBudget, spent_s: float) -> list[tuple[int, int]]:
        """The leaves whose children should bring more tokens than the time for them would bring otherwise."""
        chosen, rate = budget.choose([growth.tree for growth in growths], spent_s)
        leaves = [(tree, node) for tree, node in chosen if growths[tree].can_expand(node)]
        del leaves[min(_WIDTH * len(growths), _MOST_WIDTH) :]
        share = _YIELD * min(1.0, budget.controller.calibration)
        gains = [share * growths[tree].tree.nodes[node].path_prob for tree, node in leaves]

        def profit(width: int) -> float:
            cost_s = self._timing.seconds(width) + budget.checking_s(len(chosen), width)
            return sum(gains[:width]) - rate * cost_s if width else 0.0

        return leaves[: max(range(len(leaves) + 1), key=profit)]


def _shortlists(pipeline: Pipeline, logits: torch.Tensor, leaves: Sequence[tuple[Growth, int]]) -> list[Shortlist]:
    """The noise is that of the target model, so a draft can predict even a random choice."""
    draws = [growth.state.draw(growth.tree.path(leaf)) for growth, leaf in leaves]
    count = min(_LISTED, logits.shape[1])
    try:
        return shortlist(pipeline.head_backend, logits, draws, count)
    except Exception:  # row by row, the same error shows whose it is
        found: list[Shortlist] = [([], torch.empty(0))] * len(leaves)
        for row, (growth, _) in enumerate(leaves):
            with growth.state.failing_alone():
                (found[row],) = shortlist(pipeline.head_backend, logits[row : row + 1], draws[row : row + 1], count)
        return found
