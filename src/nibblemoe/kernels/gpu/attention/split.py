"""Attention for any GPU, and for few rows a sequence on Hopper: several programs may share a tile's keys.

Each then writes its own normalised result and the logarithm of its total, and `merge` weighs them in a fixed order.
"""

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.attention import tiles
from nibblemoe.kernels.gpu.runtime import pdl as chain
from nibblemoe.kernels.tuning.attention import LONG

_LONG = tl.constexpr(LONG)


@triton.jit
def attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, lengths: tl.tensor, offsets: tl.tensor,
    out: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, blocks: tl.tensor, query_stride: tl.tensor,
    table_stride: tl.tensor, capacity: tl.tensor, left: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    logs: tl.tensor, filling: tl.tensor, L: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """With `logs` [T, heads, splits], `out` is float32 [T, heads, splits, D]."""
    chain.wait(CHAINED, LAST=logs is None)
    batch = tables, lengths, tokens, sequences, table_stride, capacity, left, ahead
    tile, span, window = tiles.find(tl.program_id(0), tl.num_programs(0), offsets, batch, L)
    if tile[3] <= 0:
        return
    begin = span[1] // L.keys * L.keys
    end = tl.maximum(span[2], begin)
    if logs is not None:
        splits = tl.minimum(tl.maximum(tl.cdiv(end - begin, _LONG), filling), tl.num_programs(1))
        share = tl.cdiv(end - begin, L.keys * splits) * L.keys
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
        span = span[0], span[1], tl.minimum(span[2], end)

    row, key, column = tl.arange(0, L.rows), tl.arange(0, L.keys), tl.arange(0, L.size)[None, :]
    is_row = row < tile[3]
    rows = tl.load(query + tiles.row_offsets(tile, row, query_stride, L)[:, None] * L.size + column, is_row[:, None], 0)
    head = tile[0].to(tl.int64) * L.head_stride + column
    top, total = tl.full(row.shape, tiles.LOWEST, tl.float32), tl.zeros(row.shape, tl.float32)
    sums = tl.zeros(rows.shape, tl.float32)
    following = tiles.block_ids(span, begin + key, L)
    for start in range(begin, end, L.keys):
        # Ids load a step early, or the pipeliner would spend half of its stages on them.
        block, following = following, tiles.block_ids(span, start + L.keys + key, L)
        slots, exists = head + tiles.slot_offsets(block, start + key, L)[:, None], tiles.exists(block, blocks)[:, None]
        scores = tl.dot(rows, tl.load(keys + slots, exists, 0).T)
        seen = tiles.exists(tiles.block_ids(span, start + key, L), blocks)  # again, in the layout of the scores
        scores = tl.where(seen[None, :], scores, float("-inf"))
        if offsets is not None:  # a lone query sees its whole span
            for early in tl.static_range(2):
                scores = tiles.hide(scores, (tile, span, window), row[:, None], key[None, :], start, early, L)
        weights, fade, top, total = tiles.soften(scores, scale, top, total)
        sums = tl.dot(weights.to(rows.dtype), tl.load(values + slots, exists, 0), sums * fade[:, None])

    place = tiles.row_offsets(tile, row, L.kv_heads * L.group, L)
    if logs is not None:
        place = place * tl.num_programs(1) + tl.program_id(1)
        tl.store(logs + place, top + tl.log2(total), is_row)
    tl.store(out + place[:, None] * L.size + column, tiles.normalise(sums, total), is_row[:, None])


@triton.jit
def merge(
    parts: tl.tensor, logs: tl.tensor, out: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    chain.wait(CHAINED, LAST=True)
    log = tl.load(logs + row * splits + split, split < splits, float("-inf"))
    part = tl.load(parts + (row * splits + split) * SIZE + column[None, :], split < splits, 0.0)
    weight = tl.exp2(log - tl.maximum(tl.max(log), tiles.LOWEST))
    total = tl.sum(weight)
    tl.store(out + row * SIZE + column, tl.sum(part * weight, 0) / tl.where(total == 0, 1.0, total))
