"""The three sources of drafts: the text so far, a small model, and the model itself with stand-in weights."""

import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from potluck.inference.prefix_cache import Context
from potluck.inference.sampling import Sampling, noisy_scores
from potluck.inference.speculative.controller import Economy, Timing
from potluck.inference.speculative.tree import ROOT, Tree
from potluck.model.forward_batch import Step
from potluck.model.pipeline import Chain

# How often a token repeats after a match of each length. These are first guesses: the economy rescales them.
_REPEATS = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85)
_CHILDREN = 4
_WIDTH = 6  # nodes that a drafting pass expands
_YIELD = 0.85  # the share of a node's chance that its children are expected to keep
_RETRY_EVERY = 16  # passes, when drafting has not been worth its time


@dataclass(frozen=True)
class Brief:
    """What a draft is for. `context` holds all of `tokens` but the last, and must be left so."""

    context: Context
    tokens: list[int]
    sampling: Sampling
    depth: int  # the most tokens on a path
    economy: Economy


class Drafter(Protocol):
    def propose(self, brief: Brief) -> Tree: ...


class NgramDrafter:
    """Proposes what followed the longest, latest earlier occurrence of the text's end."""

    def propose(self, brief: Brief) -> Tree:
        tree, text = Tree(brief.economy.trust), np.array(brief.tokens)
        ends, matched = np.arange(len(text) - 1), 0
        while matched < min(len(_REPEATS) - 1, len(text)):
            longer = ends[(ends >= matched) & (text[np.maximum(ends - matched, 0)] == text[-1 - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched:
            period, node = brief.tokens[ends[-1] + 1 :], ROOT
            for depth in range(min(brief.depth, brief.economy.most_nodes)):
                node = tree.add(period[depth % len(period)], node, _REPEATS[min(matched + depth, len(_REPEATS) - 1)])
        return tree


class _Grower:
    """Grows a tree from its likeliest leaves, for as long as another drafting pass would raise the tokens a second."""

    def __init__(self, sharpness: float, stand_in: bool) -> None:
        self._sharpness, self._stand_in = sharpness, stand_in
        self._timing = Timing()
        self._skipped = 0

    def worthwhile(self, economy: Economy) -> bool:
        pays = _YIELD * min(1.0, economy.trust) * economy.seconds(1) > self._timing.seconds(1)
        self._skipped = 0 if pays or self._skipped == _RETRY_EVERY else self._skipped + 1
        return not self._skipped

    def grow(self, brief: Brief, context: Context, fresh: Sequence[int], step: Step) -> Tree:
        """`fresh` and `step` bring `context` up to the end of the text."""
        chain, tree = context.chain, Tree(brief.economy.trust)
        branches = chain.takes_trees and brief.context.chain.takes_trees
        vocabulary = min(chain.vocabulary, brief.context.chain.vocabulary)
        leaves, slots, spent_s = [ROOT], {ROOT: len(brief.tokens) - 1}, 0.0
        while True:
            start = time.perf_counter()
            wanted = range(len(fresh) - len(leaves), len(fresh))
            logits = chain.forward(fresh, replace(step, stand_in=self._stand_in), wanted)
            for leaf, row in zip(leaves, logits, strict=True):
                # The noise is that of the real model, so the draft can foresee even a random choice.
                scores = noisy_scores(row[:vocabulary], brief.sampling, brief.tokens + tree.path(leaf))
                best = torch.from_numpy(scores).topk(min(8, vocabulary))
                claims = (best.values * self._sharpness).softmax(0).tolist()
                for token, claim in zip(best.indices.tolist()[: _CHILDREN if branches else 1], claims, strict=False):
                    if claim > 0.01:
                        tree.add(token, leaf, claim)
            record = self._timing.record_pass if len(fresh) <= 2 * _WIDTH else self._timing.record_prompt
            record(len(fresh), time.perf_counter() - start)
            spent_s += self._timing.seconds(len(leaves))
            if not (leaves := self._worth_expanding(tree, slots, brief, spent_s)):
                return tree
            fresh = [tree.nodes[index].token for index in leaves]
            step = tree.step(context.sequence, len(brief.tokens), leaves, slots)

    def _worth_expanding(self, tree: Tree, expanded: Container[int], brief: Brief, spent_s: float) -> list[int]:
        """The leaves whose children should bring more tokens than the time for them would bring otherwise."""
        economy, ranked = brief.economy, tree.ranked()[: brief.economy.most_nodes]
        count, rate = economy.choose([tree.nodes[index].chance for index in ranked], spent_s)
        leaves = [index for index in ranked[:count] if index not in expanded and tree.nodes[index].depth < brief.depth]

        def profit(width: int) -> float:
            gain = _YIELD * min(1.0, tree.trust) * sum(tree.nodes[index].chance for index in leaves[:width])
            checking_s = economy.seconds(count + 1 + width) - economy.seconds(count + 1)
            return gain - rate * (self._timing.seconds(width) + checking_s) if width else 0.0

        return leaves[: max(range(min(_WIDTH, len(leaves)) + 1), key=profit)]


class ModelDrafter:
    """A small model with the same vocabulary, in a chain of its own."""

    def __init__(self, chain: Chain) -> None:
        self._context, self._grower = Context(chain), _Grower(sharpness=1.5, stand_in=False)

    def propose(self, brief: Brief) -> Tree:
        context, tokens = self._context, brief.tokens
        depth = min(brief.depth, context.chain.room_after(len(tokens)))
        if depth < 1 or max(tokens) >= context.chain.vocabulary or not self._grower.worthwhile(brief.economy):
            return Tree()
        tree = self._grower.grow(replace(brief, depth=depth), context, *context.catch_up(tokens))
        context.holds(tokens[: context.chain.keep(context.sequence, range(len(tokens)))])
        return tree


class StandInDrafter:
    """The model itself, with 4-bit weights. It reads the real KV cache, and what it adds there is taken back."""

    def __init__(self) -> None:
        self._grower = _Grower(sharpness=3.0, stand_in=True)

    def propose(self, brief: Brief) -> Tree:
        if not self._grower.worthwhile(brief.economy):
            return Tree()
        context, held = brief.context, len(brief.tokens) - 1
        tree = self._grower.grow(
            brief, context, brief.tokens[-1:], Step.text(context.sequence, held, 1, tentative=True)
        )
        context.chain.keep(context.sequence, range(held))
        return tree
