"""Many pairs an expert, on any GPU from sm_80 on: cp.async stages and mma.sync."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nibblemoe.kernels.gpu.gemm.common import load_factors, mma
from nibblemoe.kernels.gpu.gemm.dequant_fp8 import make_table
from nibblemoe.kernels.gpu.gemm.staging import (
    allocate_records,
    copy_async,
    copy_records,
    load_records,
    locate_records,
    operand,
    operand_layout,
    store_tile,
    token_copy_layout,
    token_shared_layout,
)
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.primitives import axes
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile

WARPS = 4
GROUPS = 4  # of 32 rows, in a program
_STAGES = gl.constexpr(3)


@gluon.jit
def _fetch(
    buffers: gl.tuple, pointers: gl.tuple, live: gl.tensor, step: gl.tensor, steps: gl.tensor, SPEC: gl.constexpr
) -> None:
    if step < steps:
        stage = step % _STAGES
        copy_records(buffers, stage, pointers[0], step, SPEC)
        copy_async(buffers[2].index(stage), pointers[1] + step * 64, live)
    async_copy.commit_group()


@gluon.jit
def mma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, row_to_token: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    SPEC: gl.constexpr, BLOCK_N: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """One program: 128 rows by up to BLOCK_N pairs. Without `row_to_token`, x is in sorted order, as `out` is."""
    table = make_table(x.dtype.element_ty)
    pdl.wait(PDL)
    expert, first, pairs = read_tile(tiles, gl.program_id(1), gl.num_programs(1))
    if pairs > 0:
        dtype: gl.constexpr = x.dtype.element_ty
        group = gl.program_id(0) * 4
        pair, column = axes(BLOCK_N, 64, token_copy_layout(dtype))
        token = first + pair if row_to_token is None else gl.load(row_to_token + first + pair, pair < pairs, 0)
        pointers = locate_records(weights, expert, group, groups, steps, 4, SPEC), x + (token * steps * 64 + column)
        tokens = gl.allocate_shared_memory(dtype, [_STAGES, BLOCK_N, 64], token_shared_layout(dtype))
        buffers = allocate_records(_STAGES, 4, SPEC) + (tokens,)
        for step in gl.static_range(_STAGES - 1):
            _fetch(buffers, pointers, pair < pairs, gl.to_tensor(step), steps, SPEC)
        factor = load_factors(factors, expert, SPEC)

        layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
        acc0 = gl.zeros([64, BLOCK_N], gl.float32, layout)
        acc1 = gl.zeros([64, BLOCK_N], gl.float32, layout)
        for step in range(steps):
            stage = step % _STAGES
            async_copy.wait_group(_STAGES - 2)
            _fetch(buffers, pointers, pair < pairs, step + _STAGES - 1, steps, SPEC)
            records = load_records(buffers[0].index(stage), buffers[1].index(stage), SPEC)
            b = tokens.index(stage).permute((1, 0)).load(operand_layout(1, layout, dtype))
            acc0 = mma(operand(records, table, 0, dtype, layout, SPEC), b, acc0)
            acc1 = mma(operand(records, table, 1, dtype, layout, SPEC), b, acc1)
        store_tile(acc0, acc1, (out, bias, input_weights, groups), factor, expert, group, first, pairs, SPEC)
