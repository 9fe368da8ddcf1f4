"""The three sources of drafts: n-grams of the text so far, a small model, and the model itself (the self-draft)."""

import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from potluck.inference.prefix_cache import CachedSequence
from potluck.inference.sampler import Sampler, shortlist
from potluck.inference.speculative.controller import DraftController, Timing
from potluck.inference.speculative.tree import ROOT, Tree
from potluck.model.forward_batch import ForwardBatch
from potluck.model.pipeline import Pipeline

# How often a token repeats after a match of each length. These are priors: the controller rescales them.
_REPEATS = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_CHILDREN = 4
_WIDTH = 6  # nodes that a drafting pass expands
_YIELD = 0.85  # the share of a node's probability that its children are expected to keep
_RETRY_EVERY = 16  # passes, when drafting has not been worth its time


@dataclass(frozen=True)
class DraftRequest:
    """The input of a drafter. `cached` holds all of `tokens` but the last, and must be left so."""

    cached: CachedSequence
    tokens: list[int]
    sampler: Sampler
    depth: int  # the most tokens on a path
    controller: DraftController


class Drafter(Protocol):
    def propose(self, request: DraftRequest) -> Tree: ...


class NgramDrafter:
    """Prompt lookup: proposes what followed the longest, latest earlier occurrence of the text's end."""

    def propose(self, request: DraftRequest) -> Tree:
        tree, text = Tree(request.controller.calibration), np.array(request.tokens)
        ends, matched = np.arange(len(text) - 1), 0
        while matched < min(len(_REPEATS) - 1, len(text)):
            longer = ends[(ends >= matched) & (text[np.maximum(ends - matched, 0)] == text[-1 - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched:
            period, node = request.tokens[ends[-1] + 1 :], ROOT
            count = min(request.depth, request.controller.most_nodes)
            guesses = [period[depth % len(period)] for depth in range(count)]
            for depth in range(request.sampler.allowed(request.tokens, guesses)):
                node = tree.add(guesses[depth], node, _REPEATS[min(matched + depth, len(_REPEATS) - 1)])
        return tree


class _TreeBuilder:
    """Grows a tree from its likeliest leaves, for as long as another drafting pass would raise the tokens a second."""

    def __init__(self, sharpness: float, self_draft: bool) -> None:
        self._sharpness, self._self_draft = sharpness, self_draft
        self._timing = Timing()
        self._skipped = 0

    def worthwhile(self, controller: DraftController) -> bool:
        pays = _YIELD * min(1.0, controller.calibration) * controller.seconds(1) > self._timing.seconds(1)
        self._skipped = 0 if pays or self._skipped == _RETRY_EVERY else self._skipped + 1
        return not self._skipped

    def grow(self, request: DraftRequest, cached: CachedSequence, fresh: Sequence[int], batch: ForwardBatch) -> Tree:
        """`fresh` and `batch` bring `cached` up to the end of the text."""
        pipeline, tree = cached.pipeline, Tree(request.controller.calibration)
        children = _CHILDREN if pipeline.takes_trees and request.cached.pipeline.takes_trees else 1
        vocabulary = min(pipeline.vocabulary, request.cached.pipeline.vocabulary)
        leaves, slots = [ROOT], {ROOT: len(request.tokens) - 1}
        spent_s = 0.0
        while True:
            start = time.perf_counter()
            wanted = range(len(fresh) - len(leaves), len(fresh))
            logits = pipeline.forward(fresh, replace(batch, stand_in=self._self_draft), wanted)
            # The noise is that of the target model, so the draft can predict even a random choice.
            draws = [request.sampler.draw(request.tokens, tree.path(leaf)) for leaf in leaves]
            best = shortlist(pipeline.head_backend, logits[:, :vocabulary], draws, min(8, vocabulary))
            for leaf, (tokens, scores) in zip(leaves, best, strict=True):
                draft_probs = (scores * self._sharpness).softmax(0).tolist()
                for token, draft_prob in zip(tokens[:children], draft_probs, strict=False):
                    if draft_prob > 0.01:
                        tree.add(token, leaf, draft_prob)
            record = self._timing.record_pass if len(fresh) <= 2 * _WIDTH else self._timing.record_prompt
            record(len(fresh), time.perf_counter() - start)
            spent_s += self._timing.seconds(len(leaves))
            if not (leaves := self._worth_expanding(tree, slots, request, spent_s)):
                return tree
            fresh = [tree.nodes[index].token for index in leaves]
            batch = tree.batch(cached.sequence, len(request.tokens), leaves, slots)

    def _worth_expanding(
        self, tree: Tree, expanded: Container[int], request: DraftRequest, spent_s: float
    ) -> list[int]:
        """The leaves whose children should bring more tokens than the time for them would bring otherwise."""
        controller = request.controller
        ranked = tree.ranked()[: controller.most_nodes]
        count, rate = controller.choose([tree.nodes[index].path_prob for index in ranked], spent_s)
        leaves = [
            index for index in ranked[:count] if index not in expanded and tree.nodes[index].depth < request.depth
        ]

        def profit(width: int) -> float:
            gain = _YIELD * min(1.0, tree.calibration) * sum(tree.nodes[index].path_prob for index in leaves[:width])
            checking_s = controller.seconds(count + 1 + width) - controller.seconds(count + 1)
            return gain - rate * (self._timing.seconds(width) + checking_s) if width else 0.0

        return leaves[: max(range(min(_WIDTH, len(leaves)) + 1), key=profit)]


class ModelDrafter:
    """A small model with the same vocabulary, in a pipeline of its own."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._cached = CachedSequence(pipeline)
        self._builder = _TreeBuilder(sharpness=1.5, self_draft=False)

    def propose(self, request: DraftRequest) -> Tree:
        cached, tokens = self._cached, request.tokens
        depth = min(request.depth, cached.pipeline.room_after(len(tokens)))
        if depth < 1 or max(tokens) >= cached.pipeline.vocabulary or not self._builder.worthwhile(request.controller):
            return Tree()
        tree = self._builder.grow(replace(request, depth=depth), cached, *cached.catch_up(tokens))
        cached.holds(tokens[: cached.pipeline.keep(cached.sequence, range(len(tokens)))])
        return tree


class SelfDrafter:
    """The model itself, with 4-bit weights. It shares the KV cache, and what it adds there is rolled back."""

    def __init__(self) -> None:
        self._builder = _TreeBuilder(sharpness=3.0, self_draft=True)

    def propose(self, request: DraftRequest) -> Tree:
        if not self._builder.worthwhile(request.controller):
            return Tree()
        cached, held = request.cached, len(request.tokens) - 1
        batch = ForwardBatch.text(cached.sequence, held, 1, tentative=True)
        tree = self._builder.grow(request, cached, request.tokens[-1:], batch)
        cached.pipeline.keep(cached.sequence, range(held))
        return tree
