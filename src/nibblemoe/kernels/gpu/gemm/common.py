"""What the FP4 GEMMs share: their description, the MMA and the epilogue.

    acc [M, N] = weights [M, K] @ x [N, K]^T

A and B are swapped: M counts an expert's stored rows (`layouts.records`) and N its (token, expert) pairs, so a lone
token wastes 7 of 8 columns and not 15 of 16 rows. A step is 64 of K, and a group is 32 of M.
"""

from dataclasses import dataclass

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.gpu.elementwise.activation import activate, gated
from nibblemoe.kernels.layouts import records

CODE_WORDS = gl.constexpr(records.CODE_WORDS)


@dataclass(frozen=True)
class Factor:
    """The compile-time description of one of an adapter's two stacks of thin matrices, as [E, rank, size]."""

    rank: int
    size: int
    strides: tuple[int, ...]
    interleaved: bool = False  # it alternates between gate and up

    @staticmethod
    def of(stack: torch.Tensor, interleaved: bool = False) -> "Factor":
        return Factor(stack.shape[1], stack.shape[2], stack.stride(), interleaved)

    @property
    def padded(self) -> int:
        return max(16, 1 << (self.rank - 1).bit_length())


@dataclass(frozen=True)
class GemmSpec:
    """The compile-time description of one GEMM."""

    block: int  # weights under one scale
    full_range: bool  # scales are E8M0, not E5M3
    gated: bool
    activation: Curve | None  # None for the down GEMM
    spare_shifts: bool = False  # multiply in their place, by numbers that ptxas cannot turn back into shifts
    unfused: bool = False  # the rows are gate and up, with a factor each, and no activation joins them
    natural: bool = False  # for mma.sync: the columns of x are in their own order, not in that of `moe.tokens`
    row_step: int = 1  # from one of a tile's rows to the next, in x and in the output
    update: Factor | None = None  # an adapter's B, which the direct plan applies

    @property
    def record(self) -> int:
        return records.record_words(self.block)

    @property
    def lanes_per_scale(self) -> int:
        return self.block // 16

    @property
    def matrices(self) -> int:
        return 2 if self.gated else 1

    @property
    def factors(self) -> int:
        return 2 if self.gated or self.unfused else 1


@gluon.jit
def mma(weights: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """acc + weights @ x by mma.sync. Full-range scales need bfloat16, so they take float16 x as two exact parts."""
    if weights.dtype != x.dtype:
        high = x.to(gl.float32).to(gl.bfloat16)
        acc = gl.nvidia.ampere.mma_v2(weights, (x.to(gl.float32) - high.to(gl.float32)).to(gl.bfloat16), acc)
        return gl.nvidia.ampere.mma_v2(weights, high, acc)
    else:
        return gl.nvidia.ampere.mma_v2(weights, x, acc)


@gluon.jit
def slot_of(slots: gl.tensor, expert: gl.tensor) -> gl.tensor:
    """Where among the weights an expert's are. `slots` is None unless they are in a cache."""
    return expert if slots is None else gl.load(slots + expert, cache_modifier=".cg")


@gluon.jit
def load_factors(factors: gl.tensor, expert: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """The factors of a tile's first and second eight rows."""
    first = gl.load(factors + expert * SPEC.factors)
    return first, gl.load(factors + expert * 2 + 1) if SPEC.factors == 2 else first


@gluon.jit
def epilogue(
    acc: gl.tensor,
    factors: gl.tuple,
    input_weights: gl.tensor,
    bias: gl.tensor,
    first_row: gl.tensor,
    SPEC: gl.constexpr,
    update: gl.tensor = None,
) -> gl.tensor:
    """Scale acc [M, N], add any bias or `update` [M], and activate, which halves M if gated.

    `input_weights` [N] may be None.
    """
    R: gl.constexpr = acc.shape[0]
    PAIRS: gl.constexpr = acc.shape[1]
    row = gl.arange(0, R, gl.SliceLayout(1, acc.type.layout))
    acc *= gl.where(row & 8 == 0, factors[0], factors[1])[:, None]
    if input_weights is not None:
        acc *= input_weights[None, :]
    if bias is not None:
        acc += gl.load(bias + first_row + row)[:, None]
    if update is not None:
        acc += update[:, None]
    if SPEC.gated:
        gate, up = gl.split(acc.reshape(R // 16, 2, 8, PAIRS).permute(0, 2, 3, 1))
        return gated(gate, up, gl.constexpr(SPEC.activation)).reshape(R // 2, PAIRS)
    elif SPEC.activation is not None:
        return activate(acc, gl.constexpr(SPEC.activation))
    else:
        return acc
