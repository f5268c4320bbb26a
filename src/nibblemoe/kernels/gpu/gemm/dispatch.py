"""The launch of one GEMM over a list of tiles, for whichever kernel a plan names, and the input that it reads."""

from dataclasses import replace
from typing import NamedTuple

import torch

from nibblemoe.kernels.gpu.gemm import block_scaled, gemv, mma, wgmma, wgmma_stages
from nibblemoe.kernels.gpu.gemm.common import GemmSpec
from nibblemoe.kernels.gpu.quant.inputs import Rows, prepare_groups
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.layouts import block_scaled as layout
from nibblemoe.kernels.layouts.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import Packed
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.plans import BlockScaled, Gemv, Mma, Sorted, Wgmma


class Gemm(NamedTuple):
    """One GEMM: its stored rows, which are padded, and the columns of its input."""

    spec: GemmSpec
    rows: int
    columns: int


class Input(NamedTuple):
    """A GEMM's activations; for each sorted row, its token if they are still tokens, and any factor."""

    rows: torch.Tensor
    row_to_token: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # if the rows are FP4 codes


def allocate_input(x: torch.Tensor, count: int, gemm: Gemm, plan: Sorted | None, *, rounds: bool) -> tuple[Rows, Input]:
    """What `quant.inputs` writes for this plan's kernel. Without a plan it is a streaming one."""
    block, permuted = gemm.spec.block * rounds, isinstance(plan, Wgmma | Mma)
    width = (layout.padded if isinstance(plan, BlockScaled) else padded)(gemm.columns)
    form = Rows(gemm.columns, width, block, gemm.spec.matrices, False, permuted)
    factors = x.new_empty(count, dtype=torch.float32) if rounds else None
    if isinstance(plan, BlockScaled):
        codes, scales = (x.new_empty((count, width // each), dtype=torch.uint8) for each in (2, block))
        return form, Input(codes, None, factors, scales)
    return form, Input(x.new_empty((count, width), dtype=torch.bfloat16 if rounds else x.dtype), None, factors)


def prepare_input(
    gemm: Gemm, x: torch.Tensor, packed: Packed, plan: Sorted | None,
    tiles: torch.Tensor | None = None, width: int = 1, *, rounds: bool,
) -> tuple[Launch, Input]:  # fmt: skip
    """Lays x [T, G, K] or [T, K] out group by group, rounded to FP4 or not, and lists any `tiles`."""
    tokens, groups = x.shape[0], x.shape[1] if x.ndim == 3 else 1
    form, given = allocate_input(x, groups * tokens, gemm, plan, rounds=rounds)
    outputs = given.rows, given.scales, given.weights, tiles
    arguments = x, packed.input_scales, *outputs, x.stride(0) // 8, x.stride(1) // 8, width
    return Launch(prepare_groups, (tokens, groups, 1), form.warps, arguments, (form,)), given


def gemm_launch(
    gpu: Gpu, gemm: Gemm, packed: Packed, given: Input, tiles: torch.Tensor, out: torch.Tensor, plan: Sorted,
    slots: torch.Tensor | None = None,
) -> Launch:  # fmt: skip
    """`slots` [E] says where among the weights each expert's are, if they are in a cache."""
    tensors = given.rows, *packed[:3], slots, given.row_to_token, given.weights, tiles, out
    groups, steps, capacity = gemm.rows // GROUP_ROWS, padded(gemm.columns) // STEP_COLUMNS, tiles.shape[0]
    if isinstance(plan, Gemv):
        config = plan.down if gemm.spec.activation is None else plan.up
        grid = gemm.rows // (16 * config.m_tiles * config.groups), capacity, 1
        constants = gemm.rows, given.rows.shape[1], gemm.spec, config
        arguments = *tensors, given.rows.stride(0) // 8
        return Launch(gemv.sorted_gemv, grid, config.split_k * config.groups, arguments, constants)
    if isinstance(plan, Wgmma | Mma):
        sized, known = (*tensors, groups, steps), (replace(gemm.spec, spare_shifts=plan.spare_shifts), plan)
        if isinstance(plan, Mma):
            return Launch(mma.mma_gemm, (-(-groups // (mma.WARPS * plan.groups)), capacity, 1), mma.WARPS, sized, known)
        grid = min(plan.programs * gpu.num_sms, capacity * -(-groups // wgmma.GROUPS)), 1, 1
        launch = Launch(wgmma.wgmma_gemm, grid, wgmma.WARPS, (*sized, capacity), known)
        return launch._replace(registers=wgmma.registers(plan), shared_bytes=wgmma_stages.shared_bytes(gemm.spec, plan))
    rows = gemm.spec.matrices * layout.padded(out.shape[1])
    return Launch(
        block_scaled.block_scaled_gemm,
        (-(-gemm.rows // layout.TILE), capacity, 1),
        block_scaled.WARPS,
        (given.rows, given.scales, given.weights, *packed[:3], slots, tiles, out),
        (rows, layout.padded(gemm.columns), out.shape[1], gemm.spec, plan.width),
    )
