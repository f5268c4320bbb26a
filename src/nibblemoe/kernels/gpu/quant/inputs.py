"""A GEMM's input, one program a row: put in sorted order, and for w4a4 rounded to FP4 under its expert's scale.

A rounded row is kept as code * block scale, which bfloat16 holds exactly, or as codes and scales for FP4 tensor
cores. Its global scale goes to `factors`, and multiplies the GEMM's accumulators.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.quant.rounding import code_words, dynamic_scale, magnitude_bits, quantize_blocks
from nibblemoe.kernels.gpu.runtime import pdl


@dataclass(frozen=True)
class Rows:
    """The compile-time description of an input. "Permuted" columns are those of `moe.tokens`."""

    columns: int
    width: int  # of a written row, which is padded with zeros
    block: int  # 0 if nothing is rounded
    matrices: int  # that have an input scale each
    was_permuted: bool
    permuted: bool

    @property
    def chunk(self) -> int:
        return min(max(triton.next_power_of_2(self.width), 512), 4096)

    @property
    def warps(self) -> int:
        return self.chunk // 512


@triton.jit
def _load(source: tl.tensor, first: tl.tensor, weight: tl.tensor, R: tl.constexpr) -> tl.tensor:
    column = first + tl.arange(0, R.chunk)
    values = tl.load(source + column, column < R.columns, 0.0)
    return values if R.block == 0 else values.to(tl.float32) * weight


@triton.jit
def _global_scale(source: tl.tensor, weight: tl.tensor, input_scales: tl.tensor, R: tl.constexpr) -> tl.tensor:
    factor = tl.maximum(tl.load(input_scales), tl.load(input_scales + (R.matrices - 1)))
    if factor == 0:
        largest = tl.zeros([tl.constexpr(R.chunk)], tl.int32)
        for first in range(0, R.columns, R.chunk):
            largest = tl.maximum(largest, magnitude_bits(_load(source, first, weight, R)))
        factor = dynamic_scale(tl.max(largest))
    return factor


@triton.jit
def _write_row(
    source: tl.tensor, weight: tl.tensor, input_scales: tl.tensor, sorted_row: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, factors: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    CHUNK: tl.constexpr = R.chunk
    BLOCK: tl.constexpr = R.block
    factor = _global_scale(source, weight, input_scales, R) if BLOCK == 16 else 1.0
    if factors is not None:
        tl.store(factors + sorted_row, factor)
    for first in range(0, R.width, CHUNK):
        values = _load(source, first, weight, R)
        if R.was_permuted:
            values = values.reshape(CHUNK // 64, 8, 4, 2).permute(0, 2, 1, 3).reshape(CHUNK)
        if BLOCK > 0:
            quotients, sizes, scale, scale_bytes = quantize_blocks(values.reshape(CHUNK // BLOCK, BLOCK), factor)
            values = (tl.where(quotients < 0, -sizes, sizes) * scale[:, None]).to(tl.bfloat16).reshape(CHUNK)
        if out_scales is not None:
            block, word = first // BLOCK + tl.arange(0, CHUNK // BLOCK), first // 8 + tl.arange(0, CHUNK // 8)
            tl.store(out_scales + sorted_row * (R.width // BLOCK) + block, scale_bytes, block < R.width // BLOCK)
            words = out.to(tl.pointer_type(tl.int32)) + sorted_row * (R.width // 8) + word
            tl.store(words, code_words(quotients, sizes).reshape(CHUNK // 8), word < R.width // 8)
        else:
            if R.permuted:
                values = values.reshape(CHUNK // 64, 4, 8, 2).permute(0, 2, 1, 3).reshape(CHUNK)
            column = first + tl.arange(0, CHUNK)
            tl.store(out + sorted_row * R.width + column, values, column < R.width)


@triton.jit
def prepare_pairs(
    x: tl.tensor, ids: tl.tensor, pair_to_row: tl.tensor, routing_weights: tl.tensor, input_scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, factors: tl.tensor, top_k: tl.tensor, x_stride_8: tl.tensor,
    R: tl.constexpr, SORTED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x is the tokens, or if SORTED an up GEMM's output. Any `routing_weights` multiply it before it is rounded."""
    pdl.wait(PDL)
    pair = tl.program_id(0)
    sorted_row = tl.load(pair_to_row + pair)
    if sorted_row >= 0:
        source = x + (sorted_row if SORTED else pair // top_k).to(tl.int64) * x_stride_8 * 8
        weight = 1.0 if routing_weights is None else tl.load(routing_weights + pair).to(tl.float32)
        _write_row(
            source, weight, input_scales + tl.load(ids + pair) * R.matrices, sorted_row, out, out_scales, factors, R
        )


@triton.jit
def prepare_groups(
    x: tl.tensor, input_scales: tl.tensor, out: tl.tensor, out_scales: tl.tensor, factors: tl.tensor, tiles: tl.tensor,
    x_stride_8: tl.tensor, group_stride_8: tl.tensor, tile_width: tl.tensor, R: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A linear layer's x [T, G, K] to rows [G, T], on a grid of T by G. It lists their `tiles` as the sort would."""
    pdl.wait(PDL)
    token, group, tokens = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    sorted_row = group * tokens + token
    if tiles is not None:
        if token % tile_width == 0:
            entry = sorted_row.to(tl.int64) << 32 | (group << 16 | tl.minimum(tile_width, tokens - token))
            tl.store(tiles + group * tl.cdiv(tokens, tile_width) + token // tile_width, entry)
    source = x + (token.to(tl.int64) * x_stride_8 + group.to(tl.int64) * group_stride_8) * 8
    _write_row(source, 1.0, input_scales + group, sorted_row, out, out_scales, factors, R)
