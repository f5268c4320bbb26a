"""Low-rank updates in a decoding step, where each launch is all latency.

shrink_pairs   t = A[e] x for each (token, expert) pair. The GEMVs of the direct plan add B[e] t to their sums
add_expanded   out += B t for a few linear layers, whose t = A x the GEMV before it has made beside out
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.gemm.common import Factor
from nibblemoe.kernels.gpu.lora.grouped import load_factor, unaligned
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import power_of_two
from nibblemoe.kernels.spec import LowRank

_AT_ONCE = 2048  # weights, in one tensor of a program
_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")
MOST_LAYERS = 4


@triton.jit
def shrink_pairs(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, ids: tl.tensor, routing_weights: tl.tensor, thin: tl.tensor,
    experts: tl.tensor, top_k: tl.tensor, x_stride_8: tl.tensor, scale: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr, FIRST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one rank of one pair, and sends for that rank of B.

    Before the FIRST GEMM, x holds tokens, and the launch before this one may have written the ids.
    """
    if FIRST:
        pdl.wait(PDL)
    else:
        pdl.release(PDL)
    rank, pair, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    chosen = tl.load(ids + pair, cache_modifier=".cg")
    live = (chosen >= 0) & (chosen < experts)
    expert = tl.where(live, chosen, 0).to(tl.int64)
    own = tl.load(a + expert * A.strides[0] + rank * A.strides[1] + column * A.strides[2], column < A.size, 0.0)
    if B.strides[2] == 1:
        lines = b + expert * B.strides[0] + rank * B.strides[1] + tl.minimum(32 * tl.arange(0, 128), B.size - 1)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l", [lines], tl.int32, False, 1)
    if routing_weights is not None:
        scale *= tl.load(routing_weights + pair, cache_modifier=".cg").to(tl.float32)
    if not FIRST:
        pdl.wait(PDL)
    x += (pair // top_k if FIRST else pair).to(tl.int64) * x_stride_8 * 8
    given = tl.load(x + column, live & (column < A.size), 0.0)
    tl.store(thin + pair * A.rank + rank, scale * tl.sum(own.to(tl.float32) * given.to(tl.float32), 0))


def shrink_launch(
    x: torch.Tensor, update: LowRank, ids: torch.Tensor, weights: torch.Tensor | None, thin: torch.Tensor, first: bool
) -> Launch:
    """`thin` is float32 [pairs, r], and includes the scale. Any `weights` multiply the input."""
    a, b = Factor.of(update.a), Factor.of(update.b.mT)
    block, loose = power_of_two(a.size), unaligned(a=update.a, b=update.b)
    arguments = x, update.a, update.b, ids, weights, thin, len(update.a), ids.shape[1], x.stride(0) // 8
    grid, warps = (a.rank, ids.numel(), 1), min(max(block // 1024, 1), 16)
    return Launch(shrink_pairs, grid, warps, (*arguments, float(update.scale)), (a, b, block, first), loose)


@dataclass(frozen=True)
class Expansion:
    factor: Factor
    scale: float
    first: int  # program

    @property
    def block(self) -> int:
        return max(16, _AT_ONCE // self.factor.padded)


@triton.jit
def _expand(thin: tl.tensor, b: tl.tensor, out: tl.tensor, L: tl.constexpr, PDL: tl.constexpr) -> None:
    F: tl.constexpr = L.factor
    BLOCK: tl.constexpr = L.block
    start, token = (tl.program_id(0) - L.first) * BLOCK, tl.program_id(1)
    expanding = load_factor(b, tl.zeros_like(token), start, BLOCK, F)
    rank, row = tl.arange(0, F.padded)[:, None], start + tl.arange(0, BLOCK)
    pdl.wait(PDL)
    before = tl.load(out + token * F.size + row, row < F.size)
    given = tl.load(thin + token * F.rank + rank, rank < F.rank, 0.0)
    update = tl.sum(expanding.to(tl.float32) * given.to(tl.float32), 0)
    tl.debug_barrier()  # several threads may have loaded what one stores
    tl.store(out + token * F.size + row, before.to(tl.float32) + L.scale * update, row < F.size)


@triton.jit
def add_expanded(
    thin0: tl.tensor, b0: tl.tensor, out0: tl.tensor, thin1: tl.tensor, b1: tl.tensor, out1: tl.tensor,
    thin2: tl.tensor, b2: tl.tensor, out2: tl.tensor, thin3: tl.tensor, b3: tl.tensor, out3: tl.tensor,
    L0: tl.constexpr, L1: tl.constexpr, L2: tl.constexpr, L3: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if L1 is None or program < L1.first:
        _expand(thin0, b0, out0, L0, PDL)
    elif L2 is None or program < L2.first:
        _expand(thin1, b1, out1, L1, PDL)
    elif L3 is None or program < L3.first:
        _expand(thin2, b2, out2, L2, PDL)
    else:
        _expand(thin3, b3, out3, L3, PDL)


def expand_launch(layers: Sequence[tuple[torch.Tensor, torch.Tensor, float, torch.Tensor]]) -> Launch:
    """Each layer has its t [T, r], its B [N, r], its scale and its output [T, N]."""
    expansions, tensors, programs = [], list[torch.Tensor](), 0
    for thin, b, scale, out in layers:
        expansions.append(Expansion(Factor.of(b.T[None]), scale, programs))
        tensors += thin, b, out
        programs += -(-len(b) // expansions[-1].block)
    absent = [None] * (MOST_LAYERS - len(layers))
    grid = programs, len(tensors[0]), 1
    return Launch(add_expanded, grid, 4, (*tensors, *absent * 3), (*expansions, *absent), last=True)
