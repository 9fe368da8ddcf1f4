"""The matmul kernels: which program takes which rows and tokens. Rows beyond a matrix's end repeat its last."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from potluck.backends.cuda.products import block_columns, read_block, row_starts, times_matrix, times_vector


@triton.jit(do_not_specialize=["tokens"])
def multiply_parts(
    x,
    out,
    data0,
    data1,
    data2,
    table,
    rows0,
    rows1,
    rows2,
    first0,
    first1,
    first2,
    tokens,
    columns,
    out_stride,
    FORMAT: tl.constexpr,
    BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Programs that share rows are neighbours, so that all but the first find them in the cache."""
    token_blocks = tl.cdiv(tokens, TOKENS)
    token_block, block = tl.program_id(0) % token_blocks, tl.program_id(0) // token_blocks
    address, rows, first = data0.to(tl.int64), rows0, first0
    if block * ROWS >= rows:
        block -= tl.cdiv(rows, ROWS)
        address, rows, first = data1.to(tl.int64), rows1, first1
    if block * ROWS >= rows:
        block -= tl.cdiv(rows, ROWS)
        address, rows, first = data2.to(tl.int64), rows2, first2
    row = block * ROWS + tl.arange(0, ROWS)
    starts = row_starts(address, tl.minimum(row, rows - 1), columns, FORMAT, BYTES)
    if TOKENS == 1:
        token = token_block.to(tl.int64)
        sums = times_vector(starts, x + token * columns, columns, table, FORMAT, DEPTH)
        tl.store(out + token * out_stride + first + row, sums, row < rows)
    else:
        token = token_block.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
        sums = times_matrix(starts, x + token * columns, token < tokens, columns, table, FORMAT, DEPTH)
        tl.store(out + token[:, None] * out_stride + first + row, sums, (token < tokens)[:, None] & (row < rows))


@triton.jit(
    do_not_specialize=["pairs_per_input", "address_stride"],
    do_not_specialize_on_alignment=["ids", "addresses"],
)
def multiply_experts(
    x,
    out,
    ids,
    slots,
    addresses,
    table,
    rows,
    columns,
    pairs_per_input,
    address_stride,
    out_stride,
    FORMAT: tl.constexpr,
    BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The grid is (pairs or blocks of slots, blocks of rows, tiles)."""
    block, tile = tl.program_id(0).to(tl.int64), tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    out += tile * rows
    leader = block if TOKENS == 1 else tl.load(slots + block * TOKENS)
    if leader >= 0:
        address = tl.load(addresses + tl.load(ids + leader) * address_stride + tile)
        starts = row_starts(address, tl.minimum(row, rows - 1), columns, FORMAT, BYTES)
        if TOKENS == 1:
            sums = tl.zeros((ROWS,), tl.float32)
            if address != 0:
                inputs = x + (tl.program_id(0) // pairs_per_input).to(tl.int64) * columns
                sums = times_vector(starts, inputs, columns, table, FORMAT, DEPTH)
            tl.store(out + block * out_stride + row, sums, row < rows)
        else:
            pair = tl.load(slots + block * TOKENS + tl.arange(0, TOKENS))
            sums = tl.zeros((TOKENS, ROWS), tl.float32)
            if address != 0:
                inputs = x + (pair // pairs_per_input).to(tl.int64) * columns
                sums = times_matrix(starts, inputs, pair >= 0, columns, table, FORMAT, DEPTH)
            tl.store(out + pair.to(tl.int64)[:, None] * out_stride + row, sums, (pair >= 0)[:, None] & (row < rows))


@triton.jit(do_not_specialize=["tokens"])
def multiply_transposed(
    x,
    out,
    data,
    table,
    rows,
    tokens,
    columns,
    x_stride,
    out_stride,
    FORMAT: tl.constexpr,
    BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each program adds to DEPTH columns of `out`, and goes through all the rows."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first = tl.program_id(1) * DEPTH
    sums = tl.zeros((TOKENS, DEPTH), tl.float32)
    for top in range(0, rows, ROWS):
        row = top + tl.arange(0, ROWS)
        inputs = tl.load(x + token * x_stride + row, (token < tokens) & (row < rows), 0.0)
        starts = row_starts(data.to(tl.int64), tl.minimum(row, rows - 1), columns, FORMAT, BYTES)
        weights = read_block(starts, first, columns, table, FORMAT, DEPTH).to(inputs.dtype)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    column = block_columns(first, FORMAT, DEPTH)
    targets, inside = out + token * out_stride + column, (token < tokens) & (column < columns)
    tl.store(targets, tl.load(targets, inside).to(tl.float32) + sums, inside)


@triton.jit
def unpack(
    out, data, table, rows, columns, FORMAT: tl.constexpr, BYTES: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    """Write out a tile's values, for the library's GEMM."""
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    starts = row_starts(data.to(tl.int64), tl.minimum(row, rows - 1), columns, FORMAT, BYTES)
    values, column = read_block(starts, first, columns, table, FORMAT, DEPTH), block_columns(first, FORMAT, DEPTH)
    tl.store(out + row[:, None] * columns + column, values.to(tl.float32), (row < rows)[:, None] & (column < columns))


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["ids"])
def sort_pairs(ids, slots, pairs, TOKENS: tl.constexpr, STEP: tl.constexpr):
    """Each program lists one expert's pairs, in blocks of TOKENS slots that it fills up with -1."""
    expert = tl.program_id(0)
    earlier = 0
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        earlier += tl.sum((tl.load(ids + pair, pair < pairs, expert) < expert).to(tl.int32))
    slots += (earlier // TOKENS + expert) * TOKENS  # which leaves each earlier expert a block to spare
    count = 0
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        own = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(slots + count + tl.cumsum(own, 0) - 1, pair, own != 0)
        count += tl.sum(own)
    end = ((earlier + count) // TOKENS - earlier // TOKENS + 1) * TOKENS
    spare = count + tl.arange(0, 2 * TOKENS)
    tl.store(slots + spare, -1, spare < end)
