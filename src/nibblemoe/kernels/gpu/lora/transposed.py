"""The backward pass through FP4 weights: out[r] = rows[r] @ W[e], from [M, N] to [M, K].

The sum runs over the weights' rows, so they cannot stay in the registers that `layouts.records` was made for. A program
dequantises 64 rows of them at a time into shared memory. Where gate and up differ in their factors, the ratio goes into
the block scales, which rounds those to bfloat16.
"""

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.gemm.dequant import codes_asm
from nibblemoe.kernels.gpu.runtime import launch, pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous
from nibblemoe.kernels.gpu.runtime.tile_list import bins_for, own_tile, tile_count
from nibblemoe.kernels.spec import Packed, WeightSpec
from nibblemoe.kernels.tuning.device import Gpu

_ROWS, _COLUMNS = 128, 128  # of a tile


@triton.jit
def _positions(W: tl.constexpr) -> tl.tensor:
    """[1, 64]: of a part's rows among the stored ones. Up's are one further on."""
    row = tl.arange(0, 64)[None, :]
    return (row // 2 % 8 * 8 + row // 16 * 2 + row % 2 if W.feeds_gemm else row) * W.matrices


@triton.jit
def _load(records: tl.tensor, part: tl.tensor, block: tl.tensor, live: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The codes and the scale words [n, 64] of these blocks [n, 1] of 16 columns. Gate and up take turns at parts."""
    STEPS: tl.constexpr = (W.columns + 63) // 64
    RECORD: tl.constexpr = 256 + 512 // W.block
    position, matrix = _positions(W), part % W.matrices
    g, step = position % 32 // 4, tl.minimum(block // 4, STEPS - 1)
    own = (position // 32 * STEPS + step) * RECORD
    records += (part - matrix) * (2 * STEPS * RECORD)
    codes = records + 2 * matrix + (own + position // 2 % 2 * 128 + g * 16 + block % 4 * 4 + position % 2 * 2)
    scales = records + (own + 256 + g * (64 // W.block) + block % 4 * 16 // W.block)
    return tl.load(codes.to(tl.pointer_type(tl.int64)), live), tl.load(scales, live)


@triton.jit
def _eight(words: tl.tensor, scale: tl.tensor, W: tl.constexpr) -> tl.tensor:
    operands = words, scale, tl.full([1, 1], 8, tl.int32), tl.full([1, 1], 17, tl.int32)
    v0, v1, v2, v3, v4, v5, v6, v7 = tl.inline_asm_elementwise(
        codes_asm(False, W.full_range), "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r", operands,
        (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16), True, 1,
    )  # fmt: skip
    return tl.join(tl.join(tl.join(v0, v4), tl.join(v2, v6)), tl.join(tl.join(v1, v5), tl.join(v3, v7)))


@triton.jit
def _dequantize(codes: tl.tensor, scales: tl.tensor, matrix: tl.tensor, ratio: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """To [64, 16 n]. Triton lays shared memory out along a gather's first axis, so that is the columns till the end."""
    byte = scales >> (_positions(W) % 4 + matrix) * 8 & 255
    bits = tl.maximum(byte << 23, 1 << 22) if W.full_range else (byte << 20) + 0x70000000
    scale = (bits.to(tl.float32, bitcast=True) * ratio).to(tl.bfloat16).to(tl.uint16, bitcast=True)
    scale = scale.to(tl.int32) * 0x10001
    both = tl.join(_eight(codes.to(tl.int32), scale, W), _eight((codes >> 32).to(tl.int32), scale, W))
    return both.permute(0, 5, 2, 3, 4, 1).reshape(16 * codes.shape[0], 64).to(tl.bfloat16, bitcast=True).T


@triton.jit
def transposed_gemm(
    rows: tl.tensor, weights: tl.tensor, factors: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    experts: tl.tensor, count: tl.tensor,
    W: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BINS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of rows and a block of K. Rows of no expert give zeros."""
    PARTS: tl.constexpr = (W.rows + 63) // 64  # of a matrix
    ACROSS: tl.constexpr = (W.columns + BLOCK_K - 1) // BLOCK_K
    WORDS: tl.constexpr = PARTS * W.matrices * 2 * ((W.columns + 63) // 64) * (256 + 512 // W.block)
    pdl.wait(PDL)
    expert, first, size = own_tile(offsets, tl.program_id(0) // ACROSS, experts, count, BINS, BLOCK_M)
    start, live = tl.program_id(0) % ACROSS * BLOCK_K, expert < experts
    gate = tl.load(factors + expert * W.matrices, live, 0.0)
    up = tl.load(factors + expert * W.matrices + (W.matrices - 1), live, 0.0)
    largest = tl.maximum(tl.abs(gate), tl.abs(up))
    gate, up = tl.where(largest > 0, tl.div_rn(gate, largest), 0.0), tl.where(largest > 0, tl.div_rn(up, largest), 0.0)
    weights += expert.to(tl.int64) * WORDS
    block = start // 16 + tl.arange(0, BLOCK_K // 16)[:, None]
    for HALVED in tl.static_range(2):
        if (size > (0 if HALVED else BLOCK_M // 2)) & (size <= BLOCK_M >> HALVED):
            index, n = tl.arange(0, BLOCK_M >> HALVED)[:, None], tl.arange(0, 64)[None, :]
            given = rows + (first + tl.minimum(index, size - 1)).to(tl.int64) * (W.matrices * W.rows) + n
            acc = tl.zeros([BLOCK_M >> HALVED, BLOCK_K], tl.float32)
            codes, scales = _load(weights, tl.zeros_like(start), block, live, W)
            for part in range(tl.where(live, W.matrices * PARTS, 0)):
                matrix, done = part % W.matrices, part // W.matrices * 64
                if W.rows % 64:
                    values = tl.load(given + matrix * W.rows + done, n < W.rows - done, 0.0)
                else:
                    values = tl.load(given + matrix * W.rows + done)
                expanded = _dequantize(codes, scales, matrix, tl.where(matrix == 0, gate, up), W)
                codes, scales = _load(weights, tl.minimum(part + 1, W.matrices * PARTS - 1), block, live, W)
                acc = tl.dot(values, expanded, acc)
            column = start + tl.arange(0, BLOCK_K)[None, :]
            place = out + (first + index).to(tl.int64) * W.columns + column
            tl.store(place, acc * largest, (index < size) & (column < W.columns))


def schedule(
    gpu: Gpu, rows: torch.Tensor, spec: WeightSpec, packed: Packed, offsets: torch.Tensor, out: torch.Tensor
) -> list[Launch]:
    experts = len(offsets) - 1
    grid = tile_count(len(rows), experts, _ROWS) * -(-spec.columns // _COLUMNS), 1, 1
    arguments = rows, packed.weights, packed.factors, offsets, out, experts, len(rows)
    constants = spec, _ROWS, _COLUMNS, bins_for(experts)
    return [Launch(transposed_gemm, grid, 4 if gpu.wgmma else 8, arguments, constants, last=True)]


def multiply(rows: torch.Tensor, *arguments: object) -> None:
    launch.run(schedule, contiguous(rows), *arguments)
