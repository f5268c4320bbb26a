"""What both attention kernels do with a tile of rows: find it, find its keys, and keep an online softmax.

Nothing here trusts an offset, a length or a block id. The softmax is in base 2, and `scale` includes that.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # the maximum before any key: finite, so that a row that sees nothing makes no NaN


@dataclass(frozen=True)
class Layout:
    """The compile-time description of a layer's heads and cache, and of a tile."""

    kv_heads: int
    group: int
    head_size: int
    block_size: int
    block_stride: int
    head_stride: int
    slot_stride: int
    block_m: int  # rows of a tile
    block_n: int  # keys of a step


@triton.jit
def as_int32(index: tl.tensor) -> tl.tensor:
    """An int64 that is out of range stays so."""
    if index.dtype == tl.int64:
        index = tl.minimum(tl.maximum(index, -1), 0x7FFFFFFF).to(tl.int32)
    return index


@triton.jit
def _find_sequence(
    offsets: tl.tensor, tile: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    """A binary search for the sequence, its tokens, and the tile's first row among its rows.

    Sequence s starts at tile `first * group // rows + s + 1`, which leaves it enough tiles without a running sum.
    Sequences -1 and B hold the tokens outside the offsets. Each offset is clamped between those met before it, so
    that every token belongs to one sequence whatever the offsets are.
    """
    low, high = tile * 0 - 1, sequences
    first, last = tile * 0, tokens
    while low < high:
        middle = (low + high + 1) >> 1
        start = tl.minimum(tl.maximum(as_int32(tl.load(offsets + middle)), first), last)
        if start * L.group // L.block_m + middle + 1 <= tile:
            low, first = middle, start
        else:
            high, last = middle - 1, start
    return low, first, last - first, (tile - (first * L.group // L.block_m + low + 1)) * L.block_m


@triton.jit
def find(item: tl.tensor, items: tl.tensor, offsets: tl.tensor, batch: tl.tuple, L: tl.constexpr) -> tl.tuple:
    """One item of work, as three tuples. Later tiles come first, since under a causal mask they take longest.

    tile    its key head, its sequence's first token, its first row, and how many rows are left from there
    span    its block table, and the range of keys that some row sees
    window  the position of its sequence's first token, `left`, `ahead`, and the range of keys that every row sees

    A query at position p sees the keys from p - left up to, but without, p + ahead.
    """
    tables, lengths, tokens, sequences, table_stride, capacity, left, ahead = batch
    index = (items - 1 - item) // L.kv_heads
    if offsets is None:
        TILES: tl.constexpr = (L.group + L.block_m - 1) // L.block_m
        sequence, first, count, row = index // TILES, index // TILES, 1, index % TILES * L.block_m
    else:
        sequence, first, count, row = _find_sequence(offsets, index, tokens, sequences, L)
    length = tl.load(lengths + sequence, (sequence >= 0) & (sequence < sequences), 0)
    length = tl.minimum(tl.maximum(as_int32(length), 0), capacity)
    position = length - count
    earliest = position + row // L.group
    latest = position + tl.minimum((row + L.block_m - 1) // L.group, count - 1)
    tile = item % L.kv_heads, first, row, count * L.group - row
    table = tables + sequence.to(tl.int64) * table_stride
    span = table, tl.maximum(earliest - left, 0), tl.minimum(latest + ahead, length)
    return tile, span, (position, left, ahead, latest - left, tl.minimum(earliest + ahead, length))


@triton.jit
def row_offsets(tile: tl.tuple, row: tl.tensor, token_stride: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Where rows of the tile start in a tensor [T, heads, ...], given the stride of a token in units of a head's."""
    head, first, first_row, _ = tile
    row = (row + first_row).to(tl.uint32)
    token, member = first + (row // L.group).to(tl.int32), (row % L.group).to(tl.int32)
    return token.to(tl.int64) * token_stride + (head * L.group + member)


@triton.jit
def block_ids(span: tl.tuple, key: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The block that holds each key, or -1 outside the span."""
    table, begin, end = span
    return as_int32(tl.load(table + key.to(tl.uint32) // L.block_size, (key >= begin) & (key < end), -1))


@triton.jit
def exists(block: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    return block.to(tl.uint32) < blocks.to(tl.uint32)


@triton.jit
def slot_offsets(block: tl.tensor, key: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Where each key starts in one head of a cache."""
    slot = key.to(tl.uint32) % L.block_size
    return block.to(tl.uint32).to(tl.int64) * L.block_stride + slot.to(tl.int64) * L.slot_stride


@triton.jit
def before(key: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """key < bound. In a tile of scores, key & 6 is the lane's share and the rest is constant, so needs no register."""
    return (key & -7) < bound - (key & 6)


@triton.jit
def mask_scores(
    scores: tl.tensor, work: tl.tuple, row: tl.tensor, key: tl.tensor, start: tl.tensor,
    EARLY: tl.constexpr, L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Minus infinity where key `start + key` is too early for a row, or else where it is too late."""
    tile, span, window = work[:3]
    position = window[0] + ((tile[2] + row).to(tl.uint32) // L.group).to(tl.int32)
    if EARLY:
        return tl.where(before(key, position - window[1] - start), float("-inf"), scores)
    else:
        return tl.where(before(key, tl.minimum(position + window[2], span[2]) - start), scores, float("-inf"))


@triton.jit
def online_softmax(scores: tl.tensor, scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """One step: its unnormalised probabilities, the factor for the accumulator, and the new maximum and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    probs = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return probs, rescale, new_max, row_sum * rescale + tl.sum(probs, 1)


@triton.jit
def normalise(acc: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Zeros for a row that saw no key."""
    return acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
