"""Split-KV attention, for any GPU and for few rows a sequence on Hopper: several programs may share a tile's keys.

Each then writes its own normalised result and its log-sum-exp, and `merge` weighs them in a fixed order.
"""

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.attention import tiles
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.tuning.attention import LONG

_LONG = tl.constexpr(LONG)


@triton.jit
def split_kv_attention(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, lengths: tl.tensor, offsets: tl.tensor,
    out: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, blocks: tl.tensor, query_stride: tl.tensor,
    table_stride: tl.tensor, capacity: tl.tensor, left: tl.tensor, ahead: tl.tensor, scale: tl.tensor,
    lse: tl.tensor, filling: tl.tensor, L: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `lse` [T, heads, splits], `out` is float32 [T, heads, splits, D]."""
    pdl.wait(PDL)
    batch = tables, lengths, tokens, sequences, table_stride, capacity, left, ahead
    tile, span, window = tiles.find(tl.program_id(0), tl.num_programs(0), offsets, batch, L)
    if tile[3] <= 0:
        return
    begin = span[1] // L.block_n * L.block_n
    end = tl.maximum(span[2], begin)
    if lse is not None:
        splits = tl.minimum(tl.maximum(tl.cdiv(end - begin, _LONG), filling), tl.num_programs(1))
        share = tl.cdiv(end - begin, L.block_n * splits) * L.block_n
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
        span = span[0], span[1], tl.minimum(span[2], end)

    row, key, column = tl.arange(0, L.block_m), tl.arange(0, L.block_n), tl.arange(0, L.head_size)[None, :]
    is_row = row < tile[3]
    query += tiles.row_offsets(tile, row, query_stride, L)[:, None] * L.head_size
    rows = tl.load(query + column, is_row[:, None], 0)
    head = tile[0].to(tl.int64) * L.head_stride + column
    row_max, row_sum = tl.full(row.shape, tiles.LOWEST, tl.float32), tl.zeros(row.shape, tl.float32)
    acc = tl.zeros(rows.shape, tl.float32)
    following = tiles.block_ids(span, begin + key, L)
    for start in range(begin, end, L.block_n):
        # Ids load a step early, or the pipeliner would spend half of its stages on them.
        block, following = following, tiles.block_ids(span, start + L.block_n + key, L)
        slots, exists = head + tiles.slot_offsets(block, start + key, L)[:, None], tiles.exists(block, blocks)[:, None]
        scores = tl.dot(rows, tl.load(keys + slots, exists, 0).T)
        seen = tiles.exists(tiles.block_ids(span, start + key, L), blocks)  # again, in the layout of the scores
        scores = tl.where(seen[None, :], scores, float("-inf"))
        if offsets is not None:  # a lone query sees its whole span
            for early in tl.static_range(2):
                scores = tiles.mask_scores(scores, (tile, span, window), row[:, None], key[None, :], start, early, L)
        probs, rescale, row_max, row_sum = tiles.online_softmax(scores, scale, row_max, row_sum)
        acc = tl.dot(probs.to(rows.dtype), tl.load(values + slots, exists, 0), acc * rescale[:, None])

    place = tiles.row_offsets(tile, row, L.kv_heads * L.group, L)
    if lse is not None:
        place = place * tl.num_programs(1) + tl.program_id(1)
        tl.store(lse + place, row_max + tl.log2(row_sum), is_row)
    tl.store(out + place[:, None] * L.head_size + column, tiles.normalise(acc, row_sum), is_row[:, None])


@triton.jit
def merge(
    parts: tl.tensor, lse: tl.tensor, out: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl.wait(PDL)
    log = tl.load(lse + row * splits + split, split < splits, float("-inf"))
    part = tl.load(parts + (row * splits + split) * SIZE + column[None, :], split < splits, 0.0)
    weight = tl.exp2(log - tl.maximum(tl.max(log), tiles.LOWEST))
    row_sum = tl.sum(weight)
    tl.store(out + row * SIZE + column, tl.sum(part * weight, 0) / tl.where(row_sum == 0, 1.0, row_sum))
