"""The launch of one product over a list of tiles, for whichever kernel a plan names, and the input that it reads."""

from dataclasses import replace
from typing import NamedTuple

import torch

from nibblemoe.kernels.gpu.gemm import block_scaled, gemv, mma, wgmma
from nibblemoe.kernels.gpu.gemm.common import Product
from nibblemoe.kernels.gpu.quant.inputs import Rows
from nibblemoe.kernels.gpu.runtime.launch import Gpu, Launch
from nibblemoe.kernels.layouts import block_scaled as blocks
from nibblemoe.kernels.layouts.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import Packed
from nibblemoe.kernels.tuning.fp4 import Gemv, Mma, Native, Wgmma


class Side(NamedTuple):
    """One product: its stored rows, which are padded, and the columns of its input."""

    product: Product
    rows: int
    columns: int


class Input(NamedTuple):
    """A product's rows, the row of each place unless they are in sorted order, and any factor of each place."""

    rows: torch.Tensor
    sources: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # if the rows are FP4 codes


def allocate_input(
    x: torch.Tensor, count: int, side: Side, plan: Gemv | Wgmma | Mma | Native | None, *, rounds: bool
) -> tuple[Rows, Input]:
    """What `kernels.gpu.inputs` writes for this plan's kernel. Without a plan it is a streaming one."""
    block, permuted = side.product.block * rounds, isinstance(plan, Wgmma | Mma)
    width = (blocks.padded if isinstance(plan, Native) else padded)(side.columns)
    form = Rows(side.columns, width, block, side.product.matrices, False, permuted)
    factors = x.new_empty(count, dtype=torch.float32) if rounds else None
    if isinstance(plan, Native):
        codes, scales = (x.new_empty((count, width // each), dtype=torch.uint8) for each in (2, block))
        return form, Input(codes, None, factors, scales)
    return form, Input(x.new_empty((count, width), dtype=torch.bfloat16 if rounds else x.dtype), None, factors)


def product_launch(
    gpu: Gpu, side: Side, packed: Packed, given: Input, tiles: torch.Tensor, out: torch.Tensor,
    plan: Gemv | Wgmma | Mma | Native,
) -> Launch:  # fmt: skip
    tensors = given.rows, *packed[:3], given.sources, given.weights, tiles, out
    groups, steps, capacity = side.rows // GROUP_ROWS, padded(side.columns) // STEP_COLUMNS, tiles.shape[0]
    if isinstance(plan, Gemv):
        stream = plan.down if side.product.activation is None else plan.up
        grid = side.rows // (16 * stream.tiles * stream.groups), capacity, 1
        constants = side.rows, given.rows.shape[1], side.product, stream, gpu.chained
        return Launch(
            gemv.sorted_gemv, grid, stream.split * stream.groups, (*tensors, given.rows.stride(0) // 8), constants
        )
    if isinstance(plan, Wgmma):
        grid = min(gpu.processors, capacity * -(-groups // wgmma.GROUPS)), 1, 1
        product = replace(side.product, spare_shifts=plan.spare_shifts)
        return Launch(wgmma.wgmma_gemm, grid, wgmma.WARPS, (*tensors, groups, steps, capacity), (product, plan))
    if isinstance(plan, Mma):
        grid = -(-groups // mma.GROUPS), capacity, 1
        return Launch(mma.mma_gemm, grid, mma.WARPS, (*tensors, groups, steps), (side.product, plan.width, gpu.chained))
    rows = side.product.matrices * blocks.padded(out.shape[1])
    return Launch(
        block_scaled.block_scaled_gemm,
        (-(-side.rows // blocks.TILE), capacity, 1),
        block_scaled.WARPS,
        (given.rows, given.scales, given.weights, *packed[:3], tiles, out),
        (rows, blocks.padded(side.columns), out.shape[1], side.product, plan.width, gpu.chained),
    )
