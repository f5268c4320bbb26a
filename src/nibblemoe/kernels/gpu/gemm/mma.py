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
    store_sums,
    token_copy_layout,
    token_shared_layout,
)
from nibblemoe.kernels.gpu.runtime import pdl as chain
from nibblemoe.kernels.gpu.runtime.primitives import axes
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile

WARPS = 4
GROUPS = 4  # of 32 rows, in a program
_STAGES = gl.constexpr(3)


@gluon.jit
def _fetch(
    buffers: gl.tuple, pointers: gl.tuple, live: gl.tensor, step: gl.tensor, steps: gl.tensor, P: gl.constexpr
) -> None:
    if step < steps:
        stage = step % _STAGES
        copy_records(buffers, stage, pointers[0], step, P)
        copy_async(buffers[2].index(stage), pointers[1] + step * 64, live)
    async_copy.commit_group()


@gluon.jit
def mma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, sources: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    P: gl.constexpr, WIDTH: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """One program: 128 rows by a tile of up to WIDTH pairs. Without `sources`, x is in sorted order, as `out` is."""
    table = make_table(x.dtype.element_ty)
    chain.wait(CHAINED)
    expert, first, pairs = read_tile(tiles, gl.program_id(1), gl.num_programs(1))
    if pairs > 0:
        dtype: gl.constexpr = x.dtype.element_ty
        group = gl.program_id(0) * 4
        pair, column = axes(WIDTH, 64, token_copy_layout(dtype))
        token = first + pair if sources is None else gl.load(sources + first + pair, pair < pairs, 0)
        pointers = locate_records(weights, expert, group, groups, steps, 4, P), x + (token * steps * 64 + column)
        tokens = gl.allocate_shared_memory(dtype, [_STAGES, WIDTH, 64], token_shared_layout(dtype))
        buffers = allocate_records(_STAGES, 4, P) + (tokens,)
        for step in gl.static_range(_STAGES - 1):
            _fetch(buffers, pointers, pair < pairs, gl.to_tensor(step), steps, P)
        factor = load_factors(factors, expert, P)

        layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
        sums0 = gl.zeros([64, WIDTH], gl.float32, layout)
        sums1 = gl.zeros([64, WIDTH], gl.float32, layout)
        for step in range(steps):
            stage = step % _STAGES
            async_copy.wait_group(_STAGES - 2)
            _fetch(buffers, pointers, pair < pairs, step + _STAGES - 1, steps, P)
            records = load_records(buffers[0].index(stage), buffers[1].index(stage), P)
            b = tokens.index(stage).permute((1, 0)).load(operand_layout(1, layout, dtype))
            sums0 = mma(operand(records, table, 0, dtype, layout, P), b, sums0)
            sums1 = mma(operand(records, table, 1, dtype, layout, P), b, sums1)
        store_sums(sums0, sums1, (out, bias, input_weights, groups), factor, expert, group, first, pairs, P)
