"""w4a4 on tensor cores that multiply FP4 under block scales (sm_100, sm_120). See `kernels.blocks` for the layout.

Weights are the 128-row operand, the only size at which sm_100 has the instruction, and pairs are the columns.
"""

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.elementwise.activation import activate, gated
from nibblemoe.kernels.gpu.runtime import pdl as chain
from nibblemoe.kernels.gpu.runtime.tile_list import unpack_tile
from nibblemoe.kernels.layouts.block_scaled import TILE

WARPS = 8
_TILE = tl.constexpr(TILE)


@triton.jit
def multiply(weights: tl.tensor, scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Bytes [rows, K / 2] and [K / 2, pairs], under scale bytes [rows, blocks] and [pairs, blocks]."""
    if scales.shape[1] * 16 == weights.shape[1] * 2:
        scales, x_scales = scales.to(tl.float8e4nv, bitcast=True), x_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(weights, scales, "e2m1", x, x_scales, "e2m1", sums)


@triton.jit
def block_scaled_gemm(
    x: tl.tensor, x_scales: tl.tensor, input_factors: tl.tensor, weights: tl.tensor, factors: tl.tensor,
    bias: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, K: tl.constexpr, OUT_WIDTH: tl.constexpr, P: tl.constexpr, WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program: 128 stored rows by a tile of up to WIDTH pairs. x and `out` are in sorted order."""
    BLOCK: tl.constexpr = P.block
    ACTIVATION: tl.constexpr = P.activation
    chain.wait(CHAINED)
    entry = tl.load(tiles + tl.program_id(1))
    expert, first, pairs = unpack_tile(entry.to(tl.int32), (entry >> 32).to(tl.int32))
    if pairs > 0:
        row, pair = tl.program_id(0) * _TILE + tl.arange(0, _TILE), tl.arange(0, WIDTH)
        place = first + tl.minimum(pair, pairs - 1)  # the last pair stands in for those after it
        byte, block = tl.arange(0, _TILE // 2), tl.arange(0, _TILE // BLOCK)
        matrix = weights + expert.to(tl.int64) * (ROWS * (K // 2 + K // BLOCK))
        codes = matrix + (row[:, None] * (K // 2) + byte[None, :])
        scales = matrix + ROWS * (K // 2) + (row[:, None] * (K // BLOCK) + block[None, :])
        pair_codes = x + (place[None, :] * (K // 2) + byte[:, None])
        pair_scales = x_scales + (place[:, None] * (K // BLOCK) + block[None, :])
        sums = tl.zeros([_TILE, WIDTH], tl.float32)
        for step in range(K // _TILE):
            bytes_done, blocks_done = step * (_TILE // 2), step * (_TILE // BLOCK)
            sums = multiply(
                tl.load(codes + bytes_done), tl.load(scales + blocks_done),
                tl.load(pair_codes + bytes_done), tl.load(pair_scales + blocks_done), sums,
            )  # fmt: skip
        sums *= tl.load(factors + expert * P.matrices + row % P.matrices)[:, None]
        sums *= tl.load(input_factors + place)[None, :]
        if bias is not None:
            sums += tl.load(bias + expert * ROWS + row)[:, None]
        if P.gated:
            gate, up = tl.split(sums.reshape(_TILE // 2, 2, WIDTH).permute(0, 2, 1))
            sums = gated(gate, up, ACTIVATION)
        elif P.activation is not None:
            sums = activate(sums, ACTIVATION)
        column = (tl.program_id(0) * sums.shape[0] + tl.arange(0, sums.shape[0]))[:, None]
        tl.store(out + place[None, :] * OUT_WIDTH + column, sums, (column < OUT_WIDTH) & (pair[None, :] < pairs))
