"""Attention for one new token of each sequence, in two launches that serve any length.

The first attends to the keys that are already cached, split among a fixed number of programs. The second adds the new
key and any sink as one more split each, merges them, and writes the cache.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.block import Heads
from nibblemoe.kernels.gpu.attention.tiles import LOWEST, normalise, online_softmax
from nibblemoe.kernels.gpu.decode.heads import LOG2_E, coefficients, find, load_sink, norm_and_turn
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.tuning import decode as tuning
from nibblemoe.kernels.tuning.device import Gpu

_ROWS = tl.constexpr(16)  # query heads of a program, the least that an MMA takes


@triton.jit
def _find(cache: tl.tensor, progress: tl.tensor, like: tl.tensor, kv_head: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """One head's keys and values; the first row that the new token sees, and its own row."""
    keys, values, first, end = find(cache, progress, like, kv_head, A)
    return keys, values, tl.maximum(first, end - A.window) if A.window else first, end - 1


@triton.jit
def _load_block(keys: tl.tensor, values: tl.tensor, row: tl.tensor, end: tl.tensor, A: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, A.padded)[None, :]
    at, live = row[:, None] * A.size + column, (row[:, None] < end) & (column < A.size)
    return tl.load(keys + at, live, 0.0, cache_modifier=".cg"), tl.load(values + at, live, 0.0, cache_modifier=".cg")


@triton.jit
def _add_block(sums: tl.tuple, query: tl.tensor, loaded: tl.tuple, live: tl.tensor, A: tl.constexpr) -> tl.tuple:
    scores = tl.where(live[None, :], tl.dot(query, loaded[0].T), float("-inf"))
    probs, rescale, row_max, row_sum = online_softmax(scores, A.scale * LOG2_E, sums[1], sums[2])
    return tl.dot(probs.to(query.dtype), loaded[1], sums[0] * rescale[:, None]), row_max, row_sum


@triton.jit
def attend_cached(
    q: tl.tensor, q_gain: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor, progress: tl.tensor, parts: tl.tensor,
    lse: tl.tensor, A: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    PASSES: tl.constexpr = (A.group + _ROWS - 1) // _ROWS
    STRIDE: tl.constexpr = TILE.splits * TILE.block_n
    kv_head, split, sequence = tl.program_id(0) // PASSES, tl.program_id(1), tl.program_id(2)
    member = tl.program_id(0) % PASSES * _ROWS + tl.arange(0, _ROWS)
    head = kv_head * A.group + tl.minimum(member, A.group - 1)
    terms = coefficients(q_gain, cos_sin + sequence * A.rotary, head[:, None], A)
    keys, values, first, end = _find(cache, progress, q, kv_head, A)
    first += split * TILE.block_n
    row = tl.arange(0, TILE.block_n)
    loaded = _load_block(keys, values, first + row, end, A)
    pdl.wait(PDL)
    if first < end:
        own = q + sequence * (A.heads * A.q_stride)
        query = norm_and_turn(own, head[:, None], terms, A.heads, A.q_stride, A).to(q.dtype.element_ty)
        zeros = tl.zeros([_ROWS], tl.float32)
        sums = tl.zeros(query.shape, tl.float32), zeros + LOWEST, zeros
        for current in range(first, end, STRIDE):
            following = _load_block(keys, values, current + STRIDE + row, end, A)
            sums, loaded = _add_block(sums, query, loaded, current + row < end, A), following
        place, wanted = (sequence * A.heads + head) * TILE.splits + split, member < A.group
        column = tl.arange(0, A.padded)[None, :]
        tl.store(parts + place[:, None] * A.padded + column, normalise(sums[0], sums[2]), wanted[:, None])
        tl.store(lse + place, sums[1] + tl.log2(sums[2]), wanted)


@triton.jit
def merge_and_append(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_gain: tl.tensor, k_gain: tl.tensor, sinks: tl.tensor,
    cos_sin: tl.tensor, cache: tl.tensor, progress: tl.tensor, parts: tl.tensor, lse: tl.tensor, out: tl.tensor,
    A: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence, one = tl.program_id(0), tl.program_id(2), tl.zeros([1, 1], tl.int32)
    kv_head, column = head // A.group, tl.arange(0, A.padded)[None, :]
    keys, values, first, new = _find(cache, progress, q, kv_head, A)
    q += sequence * (A.heads * A.q_stride)
    k += sequence * (A.kv_heads * A.size)
    cos_sin += sequence * A.rotary
    query = norm_and_turn(q, one + head, coefficients(q_gain, cos_sin, one + head, A), A.heads, A.q_stride, A)
    key = norm_and_turn(k, one + kv_head, coefficients(k_gain, cos_sin, one + kv_head, A), A.kv_heads, A.size, A)
    value = tl.load(v + (sequence * A.kv_heads + kv_head) * A.size + column, column < A.size, 0.0, cache_modifier=".cg")
    key = key.to(value.dtype)
    score, sink = (
        tl.sum(query.to(value.dtype).to(tl.float32) * key.to(tl.float32)) * (A.scale * LOG2_E),
        load_sink(sinks, head),
    )
    if A.gated:
        gate = tl.load(q + head * A.q_stride + A.size + column, column < A.size, 0.0, cache_modifier=".cg")
    split = tl.arange(0, TILE.splits)[:, None]
    place, used = (sequence * A.heads + head) * TILE.splits + split, first + split * TILE.block_n < new
    pdl.wait(PDL)
    logs, partial = tl.load(lse + place, used, float("-inf")), tl.load(parts + place * A.padded + column, used, 0.0)
    top = tl.maximum(tl.max(logs), tl.maximum(score, sink))
    weights, weight = tl.exp2(logs - top), tl.exp2(score - top)
    mixed = tl.sum(partial * weights, 0)[None, :] + weight * value.to(tl.float32)
    mixed /= tl.sum(weights) + weight + tl.exp2(sink - top)
    if A.gated:
        mixed *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out + (sequence * A.heads + head) * A.size + column, mixed, column < A.size)
    writes = (column < A.size) & (head % A.group == 0)
    tl.store(keys + new * A.size + column, key, writes)
    tl.store(values + new * A.size + column, value, writes)


def step(
    gpu: Gpu, heads: Heads, qkv: tuple[torch.Tensor, ...], weights: tuple[torch.Tensor | None, ...],
    cos_sin: torch.Tensor, cache: torch.Tensor, progress: torch.Tensor, out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """`weights` are the gains of q and of k, and the sinks. `cache` is the layer's row of the table."""
    batch, tile = len(out), tuning.keys(heads, len(out), gpu)
    parts = out.new_empty((batch, heads.heads, tile.splits, heads.padded), dtype=torch.float32)
    common = cos_sin, cache, progress, parts, parts.new_empty(parts.shape[:3])
    grid = heads.kv_heads * -(-heads.group // _ROWS.value), tile.splits, batch
    merging = min(max(tile.splits * heads.padded // 1024, 1 + 3 * (heads.norm == "all")), 8)
    return [
        Launch(attend_cached, grid, tile.warps, (qkv[0], weights[0], *common), (heads, tile), stages=1),
        Launch(
            merge_and_append, (heads.heads, 1, batch), merging, (*qkv, *weights, *common, out), (heads, tile), last=True
        ),
    ]
