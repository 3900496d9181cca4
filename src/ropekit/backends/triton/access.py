"""Device functions: which heads a block takes, and reading and writing them.

A tile of heads is a tuple of parts, each [rows, a power of two]: the pairs' first members, their second members,
and then the values before and after the rotated ones, where there are any.
"""

import triton
import triton.language as tl

from .casts import narrow
from .spec import Strided, Tokens


@triton.constexpr_function
def padded(width: int) -> int:
    return 1 << (width - 1).bit_length()


@triton.jit
def rows_of(group: tl.tensor, block: tl.tensor, tokens: Tokens, H: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """For each row, as [rows, 1]: its index on every token axis, its first head, and whether it exists."""
    row = block.to(tl.uint32) * H.rows + tl.arange(0, H.rows)[:, None].to(tl.uint32)
    if S.by_head:
        token, head = row % S.group, row // S.group
    else:
        token, head = row // H.step, row % H.step
    index, live = locate(group.to(tl.int64) * S.group + token.to(tl.int64), tokens, S)
    return index, head.to(tl.int64), live


@triton.jit
def locate(token: tl.tensor, tokens: Tokens, S: tl.constexpr) -> tl.tuple:
    """From tokens' numbers: their indices on every token axis, and whether they exist."""
    live = token < tokens.total
    index: tl.tuple = ()
    for axis in tl.static_range(len(tokens.inner_sizes) - 1, -1, -1):
        size = tokens.inner_sizes[axis]
        if S.small_index:
            outer = (token.to(tl.uint32) // size.to(tl.uint32)).to(tl.int64)
        else:
            outer = token // size
        index = (token - outer * size,) + index
        token = outer
    return (token,) + index, live


@triton.jit
def at_token(operand: Strided, index: tl.tuple) -> tl.tensor:
    pointer = operand.pointer
    for axis in tl.static_range(len(index)):
        pointer += index[axis] * operand.token_strides[axis]
    return pointer


@triton.jit
def at_head(operand: Strided, index: tl.tuple, head: tl.tensor) -> tl.tensor:
    return at_token(operand, index) + head * operand.strides[0]


@triton.jit
def at_slot(cache: Strided, slot: tl.tensor, tokens: Tokens, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    if H.paged:
        slot, page_size = slot.to(tl.uint64), tl.cast(tokens.page_size, tl.uint64)
        place = (slot // page_size).to(tl.int64) * cache.strides[0]
        place += (slot % page_size).to(tl.int64) * cache.strides[1]
    else:
        place = slot * cache.strides[1]
    return cache.pointer + place + head * cache.strides[2]


@triton.jit
def heads_that_exist(head: tl.tensor, live: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """`live` for each pass. Only a norm across heads has passes that reach past the last head."""
    REPEAT: tl.constexpr = H.repeat
    lives: tl.tuple = ()
    for nth in tl.static_range(REPEAT):
        lives = lives + (live & (head + nth * H.step < H.heads) if (nth + 1) * H.step > H.heads else live,)
    return lives


@triton.jit
def columns_that_exist(H: tl.constexpr) -> tl.tuple:
    """For each part of a whole head."""
    END: tl.constexpr = H.start + 2 * H.pairs
    exists: tl.tuple = (columns(H.pairs, 1)[1], columns(H.pairs, 1)[1])
    if H.start > 0:
        exists = exists + (columns(H.start, 1)[1],)
    if H.dim > END:
        exists = exists + (columns(H.dim - END, 1)[1],)
    return exists


@triton.jit
def columns(WIDTH: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """[1, padded width], and which exist. One vector length for all operands keeps values in their threads."""
    column = tl.arange(0, padded(WIDTH))
    if VECTOR < padded(WIDTH):
        column = tl.max_contiguous(tl.multiple_of(column, VECTOR), VECTOR)
    column = column[None, :]
    if WIDTH == padded(WIDTH):
        exists = tl.full((1, WIDTH), 1, tl.int1)
    else:
        exists = column < WIDTH
    return column, exists


@triton.jit
def load_span(
    row: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    KEEP: tl.constexpr = False,
) -> tl.tensor:
    column, exists = columns(WIDTH, VECTOR)
    return tl.load(
        row + START * stride + column * stride, live & exists, other=0, eviction_policy="evict_last" if KEEP else ""
    )


@triton.jit
def store_span(
    row: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    x: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    column, exists = columns(WIDTH, VECTOR)
    tl.store(row + START * stride + column * stride, x, live & exists)


@triton.jit
def load_pairs(
    row: tl.tensor, stride: tl.tensor, live: tl.tensor, START: tl.constexpr, ADJACENT: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    PAIRS: tl.constexpr = S.pairs
    if ADJACENT:
        both = load_span(row, stride, live, START, 2 * PAIRS, S.vector)
        first, second = tl.split(tl.reshape(both, (both.shape[0], padded(PAIRS), 2)))
    else:
        first = load_span(row, stride, live, START, PAIRS, S.pair_vector)
        second = load_span(row, stride, live, START + PAIRS, PAIRS, S.pair_vector)
    return first, second


@triton.jit
def load_heads(
    row: tl.tensor, stride: tl.tensor, live: tl.tensor, ADJACENT: tl.constexpr, H: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    END: tl.constexpr = H.start + 2 * H.pairs
    parts: tl.tuple = ()
    if H.pairs > 0:
        parts = load_pairs(row, stride, live, H.start, ADJACENT, S)
    if H.moves_rest and H.start > 0:
        parts = parts + (load_span(row, stride, live, 0, H.start, S.vector),)
    if H.moves_rest and H.dim > END:
        parts = parts + (load_span(row, stride, live, END, H.dim - END, S.vector),)
    return parts


@triton.jit
def store_heads(
    row: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    parts: tl.tuple,
    ADJACENT: tl.constexpr,
    H: tl.constexpr,
    S: tl.constexpr,
) -> None:
    END: tl.constexpr = H.start + 2 * H.pairs
    parts = [narrow(part, row.dtype.element_ty, S) for part in parts]
    if H.pairs > 0 and ADJACENT:
        both = tl.reshape(tl.join(parts[0], parts[1]), (parts[0].shape[0], 2 * padded(H.pairs)))
        store_span(row, stride, live, both, H.start, 2 * H.pairs, S.vector)
    elif H.pairs > 0:
        store_span(row, stride, live, parts[0], H.start, H.pairs, S.pair_vector)
        store_span(row, stride, live, parts[1], H.start + H.pairs, H.pairs, S.pair_vector)
    if H.moves_rest and H.start > 0:
        store_span(row, stride, live, parts[2], 0, H.start, S.vector)
    if H.moves_rest and H.dim > END:
        store_span(row, stride, live, parts[len(parts) - 1], END, H.dim - END, S.vector)
