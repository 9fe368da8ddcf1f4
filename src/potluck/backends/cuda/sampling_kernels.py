"""Triton kernels for sampling. They compute in float64, as the CPU does, so that both choose the same token.

Every filter keeps the scores at or above some value, so together they come to one cutoff for each row.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

# The columns of a row's settings. RANKED is how many of its best scores the filters need, or 0.
TEMPERATURE, RANKED, TOP_P, LOG_MIN_P, PENALTY, SETTINGS = map(tl.constexpr, (0, 1, 2, 3, 4, 6))


@triton.jit(do_not_specialize=["count"])
def penalise(logits, scores, seen, settings, stride, vocabulary, count, BLOCK: tl.constexpr):
    """Apply the repetition penalty to `scores`, a copy of the logits. `seen` is (rows, count), and may repeat."""
    row = tl.program_id(0)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(seen + row * count + places, places < count, other=0)
    found = tl.load(logits + row * stride + tokens).to(tl.float64)
    penalty = tl.load(settings + row * SETTINGS + PENALTY)
    tl.store(scores + row * vocabulary + tokens, found * tl.where(found < 0, penalty, 1 / penalty), places < count)


@triton.jit
def _scaled(ranked, places, settings):
    """Some of a row's descending scores, less its best and over the temperature. Past those ranked they are -inf."""
    count = tl.load(settings + RANKED).to(tl.int32)
    scores = tl.load(ranked + places, places < count, other=float("-inf")).to(tl.float64)
    return (scores - tl.load(ranked).to(tl.float64)) / tl.load(settings + TEMPERATURE)


@triton.jit(do_not_specialize=["width"])
def sum_masses(ranked, settings, masses, width, BLOCK: tl.constexpr):
    """The probability, not normalised, of each block of `ranked`, which is (rows, width)."""
    row, block = tl.program_id(0), tl.program_id(1)
    scaled = _scaled(ranked + row * width, block * BLOCK + tl.arange(0, BLOCK), settings + row * SETTINGS)
    tl.store(masses + row * tl.num_programs(1) + block, tl.sum(tl.exp(scaled)))


@triton.jit(do_not_specialize=["width"])
def find_cutoffs(ranked, settings, masses, limits, width, BLOCK: tl.constexpr, MOST_BLOCKS: tl.constexpr):
    """Write `limits`, (rows, 2): each row's best score, and the least scaled score that passes its filters."""
    row = tl.program_id(0)
    ranked += row * width
    settings += row * SETTINGS
    cutoff = tl.load(settings + LOG_MIN_P)
    last = tl.load(settings + RANKED).to(tl.int32) - 1
    if last >= 0:
        top_p = tl.load(settings + TOP_P)
        if top_p < 1:
            blocks, count = tl.arange(0, MOST_BLOCKS), tl.cdiv(width, BLOCK)
            sums = tl.load(masses + row * count + blocks, blocks < count, other=0)
            wanted = top_p * tl.sum(sums)
            block = tl.sum((tl.cumsum(sums, 0) < wanted).to(tl.int32))
            before = tl.sum(tl.where(blocks < block, sums, 0))
            mass = before + tl.cumsum(tl.exp(_scaled(ranked, block * BLOCK + tl.arange(0, BLOCK), settings)), 0)
            last = tl.minimum(last, block * BLOCK + tl.sum((mass < wanted).to(tl.int32)))
        cutoff = tl.maximum(cutoff, _scaled(ranked, last, settings))
    tl.store(limits + 2 * row, tl.load(ranked).to(tl.float64))
    tl.store(limits + 2 * row + 1, cutoff)


@triton.jit
def _load_128(address):
    return tl.load(address).to(tl.uint64, bitcast=True), tl.load(address + 1).to(tl.uint64, bitcast=True)


@triton.jit
def uniform(stream, jumps, tokens):
    """The numbers at places `tokens` of a PCG64 stream, as numpy's `random` gives them.

    `stream` is the state and its first increase. The state that gives a number is state + jump * increase.
    """
    state_low, state_high = _load_128(stream)
    step_low, step_high = _load_128(stream + 2)
    jump_low, jump_high = _load_128(jumps + 2 * tokens)
    low = state_low + jump_low * step_low
    high = state_high + tl.umulhi(jump_low, step_low) + jump_low * step_high + jump_high * step_low
    high += (low < state_low).to(tl.uint64)
    mixed, turn = high ^ low, high >> 58
    bits = (mixed >> turn) | (mixed << ((64 - turn) & 63))
    return (bits >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def add_noise(scores, noisy, settings, limits, streams, jumps, stride, vocabulary, BLOCK: tl.constexpr):
    """Scale, filter and add Gumbel noise, except in a greedy row. `noisy` may be `scores`."""
    row = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < vocabulary
    values = tl.load(scores + row * stride + tokens, inside, other=float("-inf")).to(tl.float64)
    temperature = tl.load(settings + row * SETTINGS + TEMPERATURE)
    if temperature > 0:
        values = (values - tl.load(limits + 2 * row)) / temperature
        kept = values >= tl.load(limits + 2 * row + 1)
        if tl.max(kept.to(tl.int32)) > 0:  # most blocks have no candidate, and float64 is slow on gaming cards
            values -= tl.log(-tl.log(uniform(streams + 4 * row, jumps, tl.minimum(tokens, vocabulary - 1))))
        values = tl.where(kept, values, float("-inf"))
    tl.store(noisy + row * vocabulary + tokens, values, inside)
