"""The end of a step: each sequence's next token, and whether it stops there.

A draw is the best of score / temperature - log(noise), with exponential noise. That is how `torch.multinomial` draws,
so a seed gives the same token.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.block import Draw
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch

_BLOCK, _BUCKETS = tl.constexpr(8192), tl.constexpr(4096)
_KEPT = tl.constexpr(2 * Draw.MOST_TOP_K)  # buckets, with room for scores that tie with the k-th


@triton.jit
def _load(scores: tl.tensor, at: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """NaN counts as inf, and so wins as it does in PyTorch."""
    values = tl.load(scores + at, at < SIZE, float("-inf"))
    return tl.where(values != values, float("inf"), values)


@triton.jit
def _best(scores: tl.tensor, noise: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The first of the largest, and its value."""
    best, where = tl.full([_BLOCK], float("-inf"), tl.float32), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, SIZE, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        values = _load(scores, at, SIZE)
        if noise is not None:
            values = values / temperature - tl.log(tl.load(noise + at, at < SIZE, 1.0))
        best, where = tl.maximum(best, values), tl.where(values > best, first, where)
    top = tl.max(best, 0)
    return tl.min(tl.where(best == top, where + tl.arange(0, _BLOCK), SIZE), 0), top


@triton.jit
def _ranks(values: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the values."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31 | -(1 << 31))).to(tl.uint32, bitcast=True)


@triton.jit
def _cut(keys: tl.tensor, weights: tl.tensor, wanted: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The largest key from which on the weights sum to `wanted`, or else 0."""
    cut, bit = tl.full([], 0, tl.uint32), tl.full([], 1 << BITS - 1, tl.uint32)
    while bit != 0:
        cut = tl.where(tl.sum(tl.where(keys >= cut + bit, weights, 0), 0) >= wanted, cut + bit, cut)
        bit >>= 1
    return cut


@triton.jit
def _fewest(ranks: tl.tensor, ids: tl.tensor, weights: tl.tensor, wanted: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Which of the best it takes for the weights to sum to `wanted`. Of a tie the later ids come first."""
    cut = _cut(ranks, weights, wanted, 32)
    order = tl.where(ranks == cut, ids + 1, tl.where(ranks > cut, (2 << BITS) - 1, 0)).to(tl.uint32)
    return order >= _cut(order, weights, wanted, BITS + 1)


@triton.jit
def _best_of_top(
    scores: tl.tensor, noise: tl.tensor, chosen: tl.tensor, draw: tl.tuple, SIZE: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    """The top k lie in the buckets with the largest maxima, which fit the registers. An id has BITS bits."""
    temperature, top_k, top_p, min_p = draw
    bucket, maxima = tl.arange(0, _BUCKETS), tl.full([_BUCKETS], float("-inf"), tl.float32)
    for first in tl.range(0, SIZE, _BUCKETS, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, _load(scores, first + bucket, SIZE))
    kept = _fewest(_ranks(maxima), bucket, 1, _KEPT, 12)
    tl.store(chosen + tl.cumsum(kept.to(tl.int32), 0) - 1, bucket, kept)
    tl.debug_barrier()
    place = tl.arange(0, _KEPT << BITS - 12)
    ids = tl.load(chosen + place % _KEPT) + place // _KEPT * _BUCKETS
    values = _load(scores, ids, SIZE)
    ranks, top = _ranks(values), tl.max(values, 0)
    weights = tl.where(ranks >= _cut(ranks, 1, top_k, 32), tl.exp((values - top) / temperature), 0.0)
    if top_p < 1:
        weights = tl.where(_fewest(ranks, ids, weights, top_p * tl.sum(weights, 0), BITS), weights, 0.0)
    merit = tl.where(weights >= min_p, weights / tl.load(noise + ids, ids < SIZE, 1.0), 0.0)
    return tl.min(tl.where(merit == tl.max(merit, 0), ids, SIZE - 1), 0), top


@triton.jit
def choose_tokens(
    scores: tl.tensor, noise: tl.tensor, scratch: tl.tensor, stops: tl.tensor, running: tl.tensor, tokens: tl.tensor,
    sequences: tl.tensor, report: tl.tensor, stop_count: tl.tensor, padding: tl.tensor, room: tl.tensor,
    length: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor,
    SIZE: tl.constexpr, BITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`report`, in the host's memory, gets each token, and whether more follow: -1 if none could be drawn."""
    sequence = tl.program_id(0).to(tl.int64)
    scores += sequence * SIZE
    if noise is not None:
        noise += sequence * SIZE
    pdl.wait(PDL)
    alive = tl.load(running + sequence) != 0
    if scratch is None:
        best, top = _best(scores, noise, temperature, SIZE)
    else:
        best, top = _best_of_top(
            scores, noise, scratch + sequence * _KEPT, (temperature, top_k, top_p, min_p), SIZE, BITS
        )
    token = best.to(tl.int64)
    if stop_count > 0:
        token = tl.where(alive, token, padding)
    for index in range(stop_count):
        alive = alive & (token != tl.load(stops + index))
    tl.debug_barrier()
    tl.store(running + sequence, alive.to(tl.int64))
    tl.store(tokens + sequence, token)
    tl.store(sequences + sequence * room + length, token)
    tl.store(report + sequence, token)
    state = alive.to(tl.int64) if noise is None else tl.where(tl.abs(top) < float("inf"), alive.to(tl.int64), -1)
    tl.store(report + tl.num_programs(0) + sequence, state)


def choose(
    scores: torch.Tensor, noise: torch.Tensor | None, draw: Draw, stops: torch.Tensor, padding: int,
    running: torch.Tensor, tokens: torch.Tensor, sequences: torch.Tensor, length: int, report: torch.Tensor,
) -> Launch:  # fmt: skip
    """The best of the float32 `scores`, or with `noise` a draw. If there are `stops`, `padding` follows one."""
    batch, size = scores.shape
    scratch = scores.new_empty((batch, _KEPT.value), dtype=torch.int32) if draw.top_k else None
    tensors = scores, noise, scratch, stops if len(stops) else running, running, tokens, sequences, report
    numbers = len(stops), padding, sequences.shape[1], length, float(draw.temperature), draw.top_k
    arguments = *tensors, *numbers, float(draw.top_p), float(draw.min_p)
    constants = size, max((size - 1).bit_length(), 12)
    return Launch(choose_tokens, (batch, 1, 1), 16, arguments, constants, ("stops",), stages=1, last=True)
