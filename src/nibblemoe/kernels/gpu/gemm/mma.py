"""Many pairs an expert, on any GPU from sm_80 on: cp.async stages and mma.sync.

A warp multiplies one or two groups of 32 rows by a tile's pairs, a unit of them at a time. With two groups, each token
that it reads from shared memory serves twice as many products. The mainloop exists once for each number of units.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nibblemoe.kernels.gpu.gemm import store
from nibblemoe.kernels.gpu.gemm.common import load_factors, mma, slot_of
from nibblemoe.kernels.gpu.gemm.dequant_fp8 import make_table
from nibblemoe.kernels.gpu.gemm.staging import (
    allocate_records,
    copy_async,
    copy_records,
    load_records,
    locate_records,
    operand,
    operand_layout,
    token_copy_layout,
    token_shared_layout,
)
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.primitives import axes, opaque
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile

WARPS = 4


@gluon.jit
def _fetch(
    buffers: gl.tuple, sources: gl.tuple, stage: gl.tensor, step: gl.tensor, steps: gl.tensor,
    UNITS: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    located, tokens = sources
    if step < steps:
        copy_records(buffers, stage, located, step, SPEC)
        for unit in gl.static_range(UNITS):
            copy_async(buffers[2][unit].index(stage), tokens[unit] + step * 64)
    async_copy.commit_group()


@gluon.jit
def _accumulate(
    buffers: gl.tuple, stage: gl.tensor, acc: gl.tuple, UNITS: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr
) -> gl.tuple:
    """One stage. The accumulators are by unit, then by group, then by tile."""
    dtype: gl.constexpr = buffers[2][0].dtype
    layout: gl.constexpr = acc[0].type.layout
    weights: gl.tuple = ()
    for group in gl.static_range(gl.constexpr(PLAN.groups)):
        codes, scales = buffers[0].index(stage).slice(4 * group, 4), buffers[1].index(stage).slice(4 * group, 4)
        records = load_records(codes, scales, SPEC)
        for tile in gl.static_range(2):
            weights += (operand(records, buffers[3], tile, dtype, layout, SPEC),)
    updated: gl.tuple = ()
    for unit in gl.static_range(UNITS):
        tokens = buffers[2][unit].index(stage).permute((1, 0))
        b = tokens.load(gl.DotOperandLayout(1, layout, 16) if SPEC.natural else operand_layout(1, layout, dtype))
        for tile in gl.static_range(len(weights)):
            updated += (mma(weights[tile], b, acc[unit * len(weights) + tile]),)
    return updated


@gluon.jit
def _compute_tile(
    buffers: gl.tuple, sources: gl.tuple, steps: gl.tensor, target: gl.tuple, factors: gl.tensor, position: gl.tuple,
    UNITS: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    out, bias, input_weights, groups = target
    expert, group, first, pairs = position
    STAGES: gl.constexpr = PLAN.stages
    UNIT: gl.constexpr = PLAN.unit
    for step in gl.static_range(STAGES - 1):
        _fetch(buffers, sources, gl.to_tensor(step), gl.to_tensor(step), steps, UNITS, SPEC, PLAN)
    factor = load_factors(factors, expert, SPEC)
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    acc: gl.tuple = ()
    for _ in gl.static_range(UNITS * PLAN.groups * 2):
        acc += (gl.zeros([64, UNIT], gl.float32, layout),)
    stage, free = gl.to_tensor(0), gl.to_tensor(STAGES - 1)
    for now in range(gl.maximum(steps, 1)):
        async_copy.wait_group(STAGES - 2)
        _fetch(buffers, sources, free, now + STAGES - 1, steps, UNITS, SPEC, PLAN)
        acc = _accumulate(buffers, stage, acc, UNITS, SPEC, PLAN)
        stage, free = gl.where(stage == STAGES - 1, 0, stage + 1), stage
    for index in gl.static_range(UNITS * PLAN.groups):
        done, rows = index // PLAN.groups * UNIT, group + index % PLAN.groups * 4
        sums = store.by_warp(acc[2 * index], acc[2 * index + 1])
        start, left = first + done * SPEC.row_step, pairs - done
        if input_weights is None:
            weights = None
        else:
            pair = store.pairs_of(sums)
            weights = gl.load(input_weights + (start + (pair & 6)) + (pair & -7), (pair & -7) < left - (pair & 6), 0.0)
        biases = None if bias is None else store.load_bias(bias, sums, expert, rows, groups)
        store.store_tile(sums, factor, weights, biases, (out, opaque(groups), rows, start, left), 0, SPEC)


@gluon.jit
def mma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, slots: gl.tensor, row_to_token: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    SPEC: gl.constexpr, PLAN: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """One program: its warps' rows by one tile of pairs. Without `row_to_token`, x is in sorted order, as `out` is."""
    dtype: gl.constexpr = x.dtype.element_ty
    STAGES: gl.constexpr = PLAN.stages
    GROUPS: gl.constexpr = 4 * PLAN.groups
    UNIT: gl.constexpr = PLAN.unit
    UNITS: gl.constexpr = PLAN.width // UNIT
    table = make_table(dtype)
    pdl.wait(PDL)
    expert, first, pairs = read_tile(tiles, gl.program_id(1), gl.num_programs(1))
    if pairs > 0:
        group = gl.program_id(0) * GROUPS
        pair, column = axes(UNIT, 64, token_copy_layout(dtype))
        tokens: gl.tuple = ()
        shared: gl.tuple = ()  # one for each unit, or Gluon would put a barrier between their copies
        for unit in gl.static_range(UNITS):
            shared += (gl.allocate_shared_memory(dtype, [STAGES, UNIT, 64], token_shared_layout(dtype)),)
            row = first + gl.minimum(unit * UNIT + pair, pairs - 1) * SPEC.row_step  # the last stands in for the rest
            tokens += (x + ((row if row_to_token is None else gl.load(row_to_token + row)) * steps * 64 + column),)
        sources = locate_records(weights, slot_of(slots, expert), group, groups, steps, GROUPS, SPEC), tokens
        buffers = allocate_records(STAGES, GROUPS, SPEC) + (shared, table)
        target, position = (out, bias, input_weights, groups), (expert, group, first, pairs)
        for count in gl.static_range(1, UNITS + 1):
            if (pairs + UNIT - 1) // UNIT == count:
                _compute_tile(buffers, sources, steps, target, factors, position, count, SPEC, PLAN)
