"""Routing tokens to experts, and mixing the experts' outputs. A pair is a token and one of its `chosen` experts."""

import math
from typing import Any

from potluck.backends.cpu import steps
from potluck.backends.cpu.codegen.fused_ops import add_scaled, clear, copy
from potluck.backends.cpu.codegen.intrinsics import fields, floats, next_task, stack_floats, subroutine, words
from potluck.backends.cpu.steps import MOST_EXPERTS, PIECE_BYTES

_PLACE_FLOATS = 2 * MOST_EXPERTS  # a word for each


@subroutine
def _take_best(values: Any, count: int) -> int:
    """The place of the largest value, which is then struck out."""
    best, largest = 0, values[0]
    for index in range(1, count):
        if values[index] > largest:
            best, largest = index, values[index]
    values[best] = -math.inf
    return best


@subroutine
def _keep_groups(ranks: Any, experts: int, groups: int, kept: int) -> None:
    """Strike out all but the groups whose two best experts have the largest sum."""
    sums, size = floats(stack_floats(MOST_EXPERTS)), experts // groups
    for group in range(groups):
        first = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            first, second = max(first, ranks[expert]), max(second, min(first, ranks[expert]))
        sums[group] = first + second
    for _ in range(kept):
        _take_best(sums, groups)
    for expert in range(experts):
        if sums[expert // size] > -math.inf:
            ranks[expert] = -math.inf


def route_kernel(job: Any) -> None:
    """Choose each token's experts and their weights. `bias` and the groups affect only the choice."""
    logits, tokens, experts, chosen, is_sigmoid, bias, groups, kept_groups, is_normed, scale = fields(job, 12)[:10]
    ids, weights = fields(job, 12)[10:]
    ranks = floats(stack_floats(MOST_EXPERTS))
    while True:
        token = next_task(job)
        if token >= tokens:
            return
        scores, own = floats(logits + token * experts * 4), floats(weights + token * chosen * 4)
        top, total = scores[0], 0.0
        for expert in range(experts):
            top = max(top, scores[expert])
        for expert in range(experts):
            scores[expert] = 1 / (1 + math.exp(-scores[expert])) if is_sigmoid else math.exp(scores[expert] - top)
            total += scores[expert]
        for expert in range(experts):
            scores[expert] /= 1.0 if is_sigmoid else total
            ranks[expert] = scores[expert] + (floats(bias)[expert] if bias else 0.0)
        if groups > 1:
            _keep_groups(ranks, experts, groups, kept_groups)
        total = 1e-20
        for rank in range(chosen):
            expert = _take_best(ranks, experts)
            words(ids)[token * chosen + rank], own[rank] = expert, scores[expert]
            total += scores[expert]
        for rank in range(chosen):
            own[rank] *= floats(scale)[0] / (total if is_normed else 1.0)


def sort_pairs_kernel(job: Any) -> None:
    """Sort the pairs by expert, and cut them into pieces of at most `most` tokens, after a row that has their number.

    `counts` gets each expert's tokens, `places` each pair's place in the order, and `picks` the token at each place.
    """
    ids, tokens, chosen, experts, most, counts, places, picks, pieces = fields(job, 9)
    if next_task(job):
        return
    for expert in range(experts):
        words(counts)[expert] = 0
    for pair in range(tokens * chosen):
        words(counts)[words(ids)[pair]] += 1
    next_places = words(stack_floats(_PLACE_FLOATS))
    first = number = 0
    for expert in range(experts):
        next_places[expert], stop = first, first + words(counts)[expert]
        while first < stop:
            number += 1
            piece = words(pieces + number * PIECE_BYTES)
            piece[steps.PIECE_EXPERT], piece[steps.PIECE_FIRST], piece[steps.PIECE_STATE] = expert, first, 0
            piece[steps.PIECE_COUNT] = min(most, stop - first)
            first += piece[steps.PIECE_COUNT]
    words(pieces)[0] = number
    for pair in range(tokens * chosen):
        place = next_places[words(ids)[pair]]
        next_places[words(ids)[pair]] += 1
        words(places)[pair], words(picks)[place] = place, pair // chosen


def gather_kernel(job: Any) -> None:
    """out = x[picks]"""
    x, picks, tokens, width, out = fields(job, 5)
    while True:
        token = next_task(job)
        if token >= tokens:
            return
        copy(out + token * width * 4, x + words(picks)[token] * width * 4, width)


def mix_kernel(job: Any) -> None:
    """Sum each token's weighted rows in the order of its choice. Without `rows`, `out` has that sum already.

    A `shared` expert's output is added, times the sigmoid of its `gate` if it has one.
    """
    rows, places, weights, chosen, tokens, width, shared, gate, out = fields(job, 9)
    share = stack_floats(1)
    while True:
        token = next_task(job)
        if token >= tokens:
            return
        target = out + token * width * 4
        if rows:
            clear(target, width)
        for pair in range(token * chosen, (token + 1) * chosen):
            add_scaled(target, rows + words(places)[pair] * width * 4, weights + pair * 4, width)
        if shared:
            floats(share)[0] = 1 / (1 + math.exp(-floats(gate)[token])) if gate else 1.0
            add_scaled(target, shared + token * width * 4, share, width)
