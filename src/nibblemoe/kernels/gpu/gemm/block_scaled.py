"""w4a4 by block-scaled MMA (sm_100, sm_120), on the weights of `layouts.block_scaled`.

Weights are the 128-row operand, the only size at which sm_100 has the instruction, and pairs are the columns.
"""

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.elementwise.activation import activate, gated
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.tile_list import unpack_tile
from nibblemoe.kernels.layouts.block_scaled import TILE

WARPS = 8
_TILE = tl.constexpr(TILE)


@triton.jit
def multiply(weights: tl.tensor, scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Bytes [rows, K / 2] and [K / 2, pairs], under scale bytes [rows, blocks] and [pairs, blocks]."""
    if scales.shape[1] * 16 == weights.shape[1] * 2:
        scales, x_scales = scales.to(tl.float8e4nv, bitcast=True), x_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(weights, scales, "e2m1", x, x_scales, "e2m1", acc)


@triton.jit
def block_scaled_gemm(
    x: tl.tensor, x_scales: tl.tensor, input_factors: tl.tensor, weights: tl.tensor, factors: tl.tensor,
    bias: tl.tensor, slots: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    M: tl.constexpr, K: tl.constexpr, OUT_WIDTH: tl.constexpr, SPEC: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program: 128 stored rows by a tile of up to BLOCK_N pairs. x and `out` are in sorted order."""
    BLOCK: tl.constexpr = SPEC.block
    ACTIVATION: tl.constexpr = SPEC.activation
    pdl.wait(PDL)
    entry = tl.load(tiles + tl.program_id(1))
    expert, first, pairs = unpack_tile(entry.to(tl.int32), (entry >> 32).to(tl.int32))
    if pairs > 0:
        row, pair = tl.program_id(0) * _TILE + tl.arange(0, _TILE), tl.arange(0, BLOCK_N)
        sorted_row = first + tl.minimum(pair, pairs - 1)  # the last pair stands in for those after it
        byte, block = tl.arange(0, _TILE // 2), tl.arange(0, _TILE // BLOCK)
        slot = expert if slots is None else tl.load(slots + expert)
        matrix = weights + slot.to(tl.int64) * (M * (K // 2 + K // BLOCK))
        codes = matrix + (row[:, None] * (K // 2) + byte[None, :])
        scales = matrix + M * (K // 2) + (row[:, None] * (K // BLOCK) + block[None, :])
        pair_codes = x + (sorted_row[None, :] * (K // 2) + byte[:, None])
        pair_scales = x_scales + (sorted_row[:, None] * (K // BLOCK) + block[None, :])
        acc = tl.zeros([_TILE, BLOCK_N], tl.float32)
        for step in range(K // _TILE):
            bytes_done, blocks_done = step * (_TILE // 2), step * (_TILE // BLOCK)
            acc = multiply(
                tl.load(codes + bytes_done), tl.load(scales + blocks_done),
                tl.load(pair_codes + bytes_done), tl.load(pair_scales + blocks_done), acc,
            )  # fmt: skip
        acc *= tl.load(factors + expert * SPEC.matrices + row % SPEC.matrices)[:, None]
        acc *= tl.load(input_factors + sorted_row)[None, :]
        if bias is not None:
            acc += tl.load(bias + expert * M + row)[:, None]
        if SPEC.gated:
            gate, up = tl.split(acc.reshape(_TILE // 2, 2, BLOCK_N).permute(0, 2, 1))
            acc = gated(gate, up, ACTIVATION)
        elif SPEC.activation is not None:
            acc = activate(acc, ACTIVATION)
        column = (tl.program_id(0) * acc.shape[0] + tl.arange(0, acc.shape[0]))[:, None]
        tl.store(out + sorted_row[None, :] * OUT_WIDTH + column, acc, (column < OUT_WIDTH) & (pair[None, :] < pairs))
