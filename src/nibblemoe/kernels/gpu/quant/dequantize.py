"""Packed weights, in either GPU layout, to [E, matrices * N, K]. A program takes 32 stored rows by 256 columns."""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, run
from nibblemoe.kernels.layouts import block_scaled, records
from nibblemoe.kernels.spec import Packed, WeightSpec
from nibblemoe.kernels.tuning.device import Gpu


@triton.jit
def _small_float(bits: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """An unsigned one, whose subnormals pass through float32's."""
    return (bits << 23 - MANTISSA).to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def dequantize_kernel(
    weights: tl.tensor, factors: tl.tensor, out: tl.tensor,
    M: tl.constexpr, K: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """M and K are padded. A word is eight codes of one row, and gate and up alternate in `position`."""
    BLOCK: tl.constexpr = W.block
    expert = (tl.program_id(0) // (M // 32)).to(tl.int64)
    position = tl.program_id(0) % (M // 32) * 32 + tl.arange(0, 32)[None, :, None]
    # Triton spreads a warp over the first axis, which must run along a row for its stores to lie side by side.
    word, code = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None, None], tl.arange(0, 8)[None, None, :]
    matrix, row, live = position % W.matrices, position // W.matrices, word < W.columns // 8
    pdl.wait(PDL)
    if W.block_scaled:
        weights += expert * (M * (K // 2 + K // BLOCK))
        codes = tl.load(weights.to(tl.pointer_type(tl.int32)) + position * (K // 8) + word, live, 0)
        byte = tl.load(weights + M * K // 2 + position * (K // BLOCK) + word * 8 // BLOCK, live, 0).to(tl.int32)
        size, sign = codes >> 4 * code & 7, codes >> 4 * code + 3
    else:
        g, tile, half = position % 32 // 4, position // 2 % 2, position % 2
        weights += (tl.program_id(0).to(tl.int64) * (K // 64) + word // 8) * (256 + 512 // BLOCK)
        codes = tl.load(weights + tile * 128 + g * 16 + word % 8 // 2 * 4 + half * 2 + word % 2, live, 0)
        byte = tl.load(weights + 256 + g * (64 // BLOCK) + word % 8 * 8 // BLOCK, live, 0) >> position % 4 * 8 & 255
        size, sign = codes >> code % 2 * 16 + code // 2 * 3 & 7, codes >> code % 2 * 16 + 12 + (code // 2 ^ 1)
        if W.feeds_gemm:
            row = (row & -64) + row // 2 % 4 * 16 + row // 8 % 8 * 2 + row % 2
    if W.full_range or (W.block_scaled and BLOCK == 32):
        scale = tl.maximum(byte << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scale = _small_float(byte, 3, 7 if W.block_scaled else 29)
    if factors is not None:
        scale *= tl.load(factors + expert * W.matrices + matrix)
    values = _small_float(size, 1, 1) * (1 - (sign & 1) * 2) * scale
    out += ((expert * W.matrices + matrix) * W.rows + row) * W.columns + word * 8 + code
    tl.store(out, values, live & (row < W.rows))


def schedule(gpu: Gpu, out: torch.Tensor, spec: WeightSpec, packed: Packed, scaled: bool = True) -> list[Launch]:
    """Unless they are `scaled`, the weights lack their matrix's factor."""
    padded = block_scaled.padded if spec.block_scaled else records.padded
    rows, columns = spec.matrices * padded(spec.rows), padded(spec.columns)
    grid = len(out) * rows // 32, -(-spec.columns // 256), 1
    arguments = packed.weights, packed.factors if scaled else None, out
    return [Launch(dequantize_kernel, grid, 8, arguments, (rows, columns, spec), ("factors",), last=True)]


def dequantize(spec: WeightSpec, packed: Packed, out: torch.Tensor) -> None:
    run(schedule, out, spec, packed)
