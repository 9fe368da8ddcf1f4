"""Triton kernels for attention over a paged KV cache.

A row of the cache is a token's keys and then its values. `backends/paging` describes `plan`, `tree` and `pages`.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from potluck.backends import paging

PLAN_COLUMNS, TREE_SLOTS = tl.constexpr(paging.PLAN_COLUMNS), tl.constexpr(paging.TREE_SLOTS)
FIRST_PAGE, TREE_START = tl.constexpr(paging.FIRST_PAGE), tl.constexpr(paging.TREE_START)
SLOT, POSITION = tl.constexpr(paging.SLOT), tl.constexpr(paging.POSITION)
ITEM_FIRST, ITEM_COUNT = tl.constexpr(paging.ITEM_FIRST), tl.constexpr(paging.ITEM_COUNT)
_FLOOR = tl.constexpr(-1e30)  # finite, so that a query which sees nothing in one split gives no NaN


@triton.jit
def find_rows(pages, layer, layers, first_page, slots, wanted, like, ROW: tl.constexpr, PAGE_ROWS: tl.constexpr):
    """Pointers to these slots' rows, with the type of `like`."""
    addresses = tl.load(pages + (first_page + slots // PAGE_ROWS) * layers + layer, wanted, other=0)
    return addresses.to(tl.pointer_type(like.dtype.element_ty)) + slots % PAGE_ROWS * ROW


@triton.jit(do_not_specialize=["layer", "layers", "window"])
def attend(
    query,
    query_stride,
    plan,
    tree,
    pages,
    layer,
    layers,
    window,
    scale,
    softcap,
    sinks,
    out,
    partials,
    SHARE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Online softmax for one item (some tokens of a sequence), one group of heads, and one split of the context."""
    item, group, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    count = tl.load(plan + item * PLAN_COLUMNS + ITEM_COUNT)
    if count == 0:
        return
    first = tl.load(plan + item * PLAN_COLUMNS + ITEM_FIRST)
    first_page = tl.load(plan + first * PLAN_COLUMNS + FIRST_PAGE)
    tree_start = tl.load(plan + first * PLAN_COLUMNS + TREE_START)
    stop = tl.load(plan + first * PLAN_COLUMNS + SLOT) + count

    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, PADDED)
    is_query, in_head = lanes < count * SHARE, (columns < SIZE)[None, :]
    tokens, heads = first + tl.minimum(lanes // SHARE, count - 1), group * SHARE + lanes % SHARE
    positions = tl.load(plan + tokens * PLAN_COLUMNS + POSITION)
    starts = query + tokens.to(tl.int64) * query_stride + heads * SIZE
    queries = tl.load(starts[:, None] + columns[None, :], in_head, other=0)

    start = tl.maximum(tl.min(positions) - window + 1, 0)
    length = tl.cdiv(tl.cdiv(stop - start, splits), KEYS) * KEYS
    start += split * length
    stop = tl.minimum(stop, start + length)
    top = tl.full((QUERIES,), _FLOOR, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, PADDED), tl.float32)
    for base in range(start, stop, KEYS):
        slots = base + tl.arange(0, KEYS)
        is_slot = slots < stop
        rows = find_rows(pages, layer, layers, first_page, slots, is_slot, query, 2 * GROUPS * SIZE, PAGE_ROWS)
        rows += group * SIZE
        rows = tl.multiple_of(rows, 16)
        places, wanted = rows[:, None] + columns[None, :], is_slot[:, None] & in_head
        keys, values = tl.load(places, wanted, other=0), tl.load(places + GROUPS * SIZE, wanted, other=0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = positions[:, None] - slots[None, :]
        if tree is not None:
            in_tree = (is_slot & (slots >= tree_start))[None, :] & is_query[:, None]
            listed = tl.load(tree + tokens[:, None] * TREE_SLOTS + (slots - tree_start)[None, :], in_tree, other=0)
            distances = tl.where(in_tree, listed, distances)
        sees = is_slot[None, :] & (distances >= 0) & (distances < window)
        new_top = tl.maximum(top, tl.max(tl.where(sees, scores, _FLOOR), 1))
        weights = tl.where(sees, tl.exp(tl.minimum(scores - new_top[:, None], 0.0)), 0.0)
        decay = tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
        top = new_top

    results = tokens.to(tl.int64) * (GROUPS * SHARE) + heads
    if partials is None:
        if sinks is not None:
            total += tl.exp(tl.load(sinks + heads).to(tl.float32) - top)
        tl.store(out + results[:, None] * SIZE + columns[None, :], sums / total[:, None], is_query[:, None] & in_head)
    else:
        own = partials + (results * splits + split) * (SIZE + 2)
        tl.store(own[:, None] + columns[None, :], sums, is_query[:, None] & in_head)
        tl.store(own + SIZE, top, is_query)
        tl.store(own + SIZE + 1, total, is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(partials, splits, sinks, out, SIZE: tl.constexpr, PADDED: tl.constexpr, MOST_SPLITS: tl.constexpr):
    """One token's output for one head, from each split's weighted sum, top score and total weight."""
    head = tl.program_id(1)
    result = tl.program_id(0) * tl.num_programs(1) + head
    indices, columns = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    own, is_split = partials + (result * splits + indices) * (SIZE + 2), indices < splits
    tops = tl.load(own + SIZE, is_split, other=_FLOOR)
    top = tl.max(tops)
    decays = tl.exp(tops - top)
    total = tl.sum(decays * tl.load(own + SIZE + 1, is_split, other=0))
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - top)
    sums = tl.load(own[:, None] + columns[None, :], is_split[:, None] & (columns < SIZE)[None, :], other=0)
    tl.store(out + result * SIZE + columns, tl.sum(sums * decays[:, None], 0) / total, columns < SIZE)


@triton.jit(do_not_specialize=["layer", "layers"])
def rotate_and_store(
    qkv,
    cos,
    sin,
    query_norm,
    key_norm,
    epsilon,
    plan,
    pages,
    layer,
    layers,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
):
    """One head of one token. A query is normed and rotated in place, and a key on its way to the cache."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    half = SIZE // 2
    columns = tl.arange(0, PADDED // 2)
    inside = columns < half
    source = qkv + (token * (HEADS + 2 * GROUPS) + head) * SIZE
    low = tl.load(source + columns, inside, other=0).to(tl.float32)
    high = tl.load(source + half + columns, inside, other=0).to(tl.float32)
    if head < HEADS + GROUPS:
        if query_norm is not None:
            weight = query_norm
            if head >= HEADS:
                weight = key_norm
            factor = tl.rsqrt(tl.sum(low * low + high * high) / SIZE + epsilon)
            low *= factor * tl.load(weight + columns, inside, other=0).to(tl.float32)
            high *= factor * tl.load(weight + half + columns, inside, other=0).to(tl.float32)
        cosine = tl.load(cos + token * SIZE + columns, inside, other=0)
        sine = tl.load(sin + token * SIZE + columns, inside, other=0)
        low, high = low * cosine - high * sine, high * cosine + low * sine
    if head < HEADS:
        tl.store(source + columns, low, inside)
        tl.store(source + half + columns, high, inside)
    else:
        first_page, slot = (
            tl.load(plan + token * PLAN_COLUMNS + FIRST_PAGE),
            tl.load(plan + token * PLAN_COLUMNS + SLOT),
        )
        row = find_rows(pages, layer, layers, first_page, slot, slot >= 0, qkv, 2 * GROUPS * SIZE, PAGE_ROWS)
        target = row + (head - HEADS) * SIZE
        tl.store(target + columns, low, inside)
        tl.store(target + half + columns, high, inside)


@triton.jit(do_not_specialize=["count"])
def move_rows(moves, count, row_words, WORDS: tl.constexpr):
    """Copy rows of 16-bit words. `moves` is (lists, count, 2): a source and a target. A list is done in order."""
    words = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    for index in range(count):
        move = moves + (tl.program_id(0) * count + index) * 2
        source = tl.load(move).to(tl.pointer_type(tl.int16))
        target = tl.load(move + 1).to(tl.pointer_type(tl.int16))
        tl.store(target + words, tl.load(source + words, words < row_words), words < row_words)
