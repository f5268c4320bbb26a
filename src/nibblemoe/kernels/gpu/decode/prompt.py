"""Attention for many new tokens of each sequence: one launch turns q and k and writes the cache, and one attends."""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.block import Heads
from nibblemoe.kernels.gpu.attention.tiles import LOWEST, online_softmax
from nibblemoe.kernels.gpu.decode.heads import LOG2_E, coefficients, find, load_sink, norm_and_turn
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.tuning import decode as tuning
from nibblemoe.kernels.tuning.device import Gpu

_HEADS = tl.constexpr(8)  # that a program turns


@triton.jit
def turn_and_append(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_gain: tl.tensor, k_gain: tl.tensor, cos_sin: tl.tensor,
    queries: tl.tensor, cache: tl.tensor, progress: tl.tensor, A: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A grid of tokens by runs of heads, q's first, by sequences."""
    Q_RUNS: tl.constexpr = (A.heads + _HEADS - 1) // _HEADS
    sequence, column = tl.program_id(2).to(tl.int64), tl.arange(0, A.padded)[None, :]
    token = sequence * tl.num_programs(0) + tl.program_id(0)
    cos_sin += token * A.rotary
    pdl.wait(PDL)
    if tl.program_id(1) < Q_RUNS:
        head = tl.minimum(tl.program_id(1) * _HEADS + tl.arange(0, _HEADS), A.heads - 1)[:, None]
        terms = coefficients(q_gain, cos_sin, head, A)
        query = norm_and_turn(q + token * (A.heads * A.q_stride), head, terms, A.heads, A.q_stride, A)
        tl.store(queries + (token * A.heads + head) * A.size + column, query, column < A.size)
    else:
        wanted = (tl.program_id(1) - Q_RUNS) * _HEADS + tl.arange(0, _HEADS)[:, None]
        kv_head, live = tl.minimum(wanted, A.kv_heads - 1), (wanted < A.kv_heads) & (column < A.size)
        k_terms = coefficients(k_gain, cos_sin, kv_head, A)
        key = norm_and_turn(k + token * (A.kv_heads * A.size), kv_head, k_terms, A.kv_heads, A.size, A)
        keys, values, _, past = find(cache, progress, q, kv_head, A)
        at = (past + tl.program_id(0)) * A.size + column
        tl.store(keys + at, key, live)
        tl.store(values + at, tl.load(v + (token * A.kv_heads + kv_head) * A.size + column, live), live)


@triton.jit
def _sweep(
    sums: tl.tuple, query: tl.tensor, cached: tl.tuple, own: tl.tensor, begin: tl.tensor, stop: tl.tensor,
    end: tl.tensor, MASKED: tl.constexpr, A: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The blocks of keys from `begin` to `stop`, for queries whose `own` keys are in those rows."""
    acc, row_max, row_sum = sums
    column = tl.arange(0, A.padded)[None, :]
    for first in range(begin, stop, TILE.block_n):
        row = first + tl.arange(0, TILE.block_n)
        at, live = row[:, None] * A.size + column, column < A.size
        if MASKED:
            live = live & (row[:, None] < end)
        scores = tl.dot(query, tl.load(cached[0] + at, live, 0.0).T)
        if MASKED:
            seen = row[None, :] <= own
            if A.window:
                seen = seen & (row[None, :] > own - A.window)
            scores = tl.where(seen, scores, float("-inf"))
        probs, rescale, row_max, row_sum = online_softmax(scores, A.scale * LOG2_E, row_max, row_sum)
        acc = tl.dot(probs.to(query.dtype), tl.load(cached[1] + at, live, 0.0), acc * rescale[:, None])
    return acc, row_max, row_sum


@triton.jit
def attend_prompt(
    q: tl.tensor, queries: tl.tensor, sinks: tl.tensor, cache: tl.tensor, progress: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, A: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A grid of heads by tiles of tokens, the longest first, by sequences. A token of padding gives zeros."""
    head, sequence = tl.program_id(0), tl.program_id(2).to(tl.int64)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE.block_m
    token, column = first + tl.arange(0, TILE.block_m)[:, None], tl.arange(0, A.padded)[None, :]
    place, live = (sequence * tokens + token) * A.heads + head, (token < tokens) & (column < A.size)
    pdl.wait(PDL)
    query = tl.load(queries + place * A.size + column, live, 0.0)
    keys, values, begin, past = find(cache, progress, q, head // A.group, A)
    cached, end = (keys, values), past + tl.minimum(first + TILE.block_m, tokens)
    zeros = tl.zeros([tl.constexpr(TILE.block_m)], tl.float32)
    sums = tl.zeros(query.shape, tl.float32), zeros + LOWEST, zeros
    if A.window:  # the blocks that are too early for some queries
        early = tl.maximum(begin, past + first - A.window + 1)
        begin = early + tl.cdiv(tl.maximum(end - A.window - early, 0), TILE.block_n) * TILE.block_n
        sums = _sweep(sums, query, cached, past + token, early, begin, end, True, A, TILE)
    diagonal = begin + tl.maximum(past + first + 1 - begin, 0) // TILE.block_n * TILE.block_n
    sums = _sweep(sums, query, cached, past + token, begin, diagonal, end, False, A, TILE)
    acc, row_max, row_sum = _sweep(sums, query, cached, past + token, diagonal, end, end, True, A, TILE)
    acc *= tl.where(row_sum == 0, 0.0, 1 / (row_sum + tl.exp2(load_sink(sinks, head) - row_max)))[:, None]
    if A.gated:
        acc *= tl.sigmoid(tl.load(q + place * A.q_stride + A.size + column, live, 0.0).to(tl.float32))
    tl.store(out + place * A.size + column, acc, live)


def prompt(
    gpu: Gpu, heads: Heads, qkv: tuple[torch.Tensor, ...], weights: tuple[torch.Tensor | None, ...],
    cos_sin: torch.Tensor, cache: torch.Tensor, progress: torch.Tensor, out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """As `attention.step`, but `progress` does not count these tokens yet."""
    batch, tile, queries = len(progress), tuning.prompt(heads, gpu), torch.empty_like(out)
    tokens, runs = len(out) // batch, sum(-(-count // _HEADS.value) for count in (heads.heads, heads.kv_heads))
    turning = *qkv, *weights[:2], cos_sin, queries, cache, progress
    attending = qkv[0], queries, weights[2], cache, progress, out, tokens
    grid = heads.heads, -(-tokens // tile.block_m), batch
    return [
        Launch(turn_and_append, (tokens, runs, batch), 4, turning, (heads,)),
        Launch(attend_prompt, grid, tile.warps, attending, (heads, tile), stages=tile.stages, last=True),
    ]
