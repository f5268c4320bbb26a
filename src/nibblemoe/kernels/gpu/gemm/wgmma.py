"""Many pairs an expert, on Hopper: weights are dequantised into the register operand of wgmma.

The kernel is persistent and warp-specialised. A program works through items of 256 rows by one tile of pairs. The
producer warpgroup copies each step's weights and tokens into a shared-memory pipeline. Two consumer warpgroups multiply
128 rows each and are free to drift apart, so one's epilogue hides behind the other's mainloop. The mainloop exists once
for each BLOCK_N, and an item runs the narrowest that holds its pairs. All share one epilogue.

A consumer's second tile is dequantised while the first one's wgmma runs. No wgmma is in flight across the loop's back
edge, where ptxas would keep the operands of every mainloop in registers at once. An item's description comes through
the pipeline with its first stage; an empty item ends the work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibblemoe.kernels.gpu.gemm import store, warpgroup, wgmma_stages
from nibblemoe.kernels.gpu.gemm.common import slot_of
from nibblemoe.kernels.gpu.gemm.dequant import weight_registers
from nibblemoe.kernels.gpu.gemm.dequant_fp8 import fp8_registers, make_table
from nibblemoe.kernels.gpu.runtime import pdl, pipeline
from nibblemoe.kernels.gpu.runtime.primitives import exit_warp, opaque
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile
from nibblemoe.kernels.tuning.plans import Wgmma

WARPS = 4  # of the producer
GROUPS = 8  # of 32 rows in an item, one for each consumer warp
_RECIPROCAL = gl.constexpr("div.u64 $0, 1 << 40, $1; add.u64 $0, $0, 1;")  # as PTX, so that it runs once, and early
_SHUFFLE = gl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 31, -1;")


def registers(plan: Wgmma) -> int | None:
    """Of a thread as the kernel starts, if it must leave room for another program."""
    return None if plan.programs == 1 else 80


@gluon.constexpr_function
def _is_tight(plan: Wgmma) -> bool:
    """Whether its accumulators leave few registers."""
    return plan.widths[-1] > 160


@gluon.constexpr_function
def _consumer_registers(plan: Wgmma) -> int:
    """A producer has the rest: 32 where an SM has two programs, 24 beside the widest tiles, and else 40."""
    return 104 if plan.programs == 2 else 240 if _is_tight(plan) else 232


@gluon.constexpr_function
def _width(plan: Wgmma, index: int) -> int:
    return plan.widths[index] if index >= 0 else 0


@gluon.constexpr_function
def _widths(plan: Wgmma) -> int:
    return len(plan.widths)


@gluon.constexpr_function
def _widest(plan: Wgmma) -> int:
    return plan.widths[-1]


@gluon.jit
def _item(work: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The tile and the first row group. Programs take items back and forth, to even out a list from wide to narrow."""
    groups, _, reciprocal = work
    programs = gl.num_programs(0)
    item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    tile = (item * reciprocal >> 40).to(gl.int32)
    return tile, item * 8 - tile * (groups + 7 & -8)


@gluon.jit
def _first_record(
    weights: gl.tensor, slot: gl.tensor, group: gl.tensor, work: gl.tuple, SPEC: gl.constexpr
) -> gl.tensor:
    """The last row group of a matrix stands in for those after it."""
    groups, steps, _ = work
    before = (slot * groups + gl.minimum(group, groups - 1)).to(gl.uint32).to(gl.int64)
    return weights + before * (steps * SPEC.record).to(gl.uint32).to(gl.int64)


@gluon.jit
def _producer(
    stages: gl.tensor, barriers: gl.tensor, work: gl.tuple, tiles: gl.tensor, capacity: gl.tensor, x: gl.tensor,
    weights: gl.tensor, factors: gl.tensor, slots: gl.tensor, row_to_token: gl.tensor,
    SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    steps = work[1]
    ROWS: gl.constexpr = 128 * 16 // PLAN.token_bytes  # that one instruction of every thread copies
    pair, column, place = wgmma_stages.token_pieces(PLAN)
    warp = wgmma_stages.own_warp()
    state, turn = (gl.to_tensor(0), gl.to_tensor(0)), 0
    tile, group = _item(work, turn)
    expert, first, pairs = read_tile(tiles, tile, capacity)
    while pairs > 0:
        slot = slot_of(slots, expert)
        upper = _first_record(weights, slot, group + warp, work, SPEC)
        lower = _first_record(weights, slot, group + warp + 4, work, SPEC)
        offsets: gl.tuple = ()
        for at in gl.static_range(0, _widest(PLAN), ROWS):
            row = opaque(first + at * SPEC.row_step) + pair * SPEC.row_step
            token = row if row_to_token is None else gl.load(row_to_token + row, pair < pairs - at, 0)
            if not _is_tight(PLAN):
                offsets += (token * steps * 64 + column,)
            elif at // ROWS % 2 == 0:
                offsets += (token & 0xFFFF,)
            else:  # two rows to a register, since a call has at most 2^16
                offsets = offsets[:-1] + (opaque(offsets[-1] | token << 16),)
        pipeline.producer_acquire(barriers, state)
        pipeline.announce(barriers, state, tiles + tile, pairs > 0, factors + expert * SPEC.factors, SPEC.factors)
        turn += 1
        tile, group = _item(work, turn)
        following = read_tile(tiles, tile, capacity)
        for step in range(steps):
            now, left = opaque(step), opaque(pairs) - pair
            pipeline.producer_acquire(barriers, state)
            stage = stages + state[0] * wgmma_stages.stage_bytes(SPEC, PLAN)
            sources = upper + now * SPEC.record, lower + now * SPEC.record
            wgmma_stages.copy_records(stage, warp, sources, pipeline.full_barrier(barriers, state), SPEC, PLAN)
            for chunk in gl.static_range(0, _widest(PLAN), 32):
                if chunk == 0 or pairs > chunk:
                    for at in gl.static_range(chunk, min(chunk + 32, _widest(PLAN)), ROWS):
                        if _is_tight(PLAN):
                            token = opaque(offsets[at // ROWS // 2]) >> at // ROWS % 2 * 16 & 0xFFFF
                            offset = token * steps * 64 + column
                        else:
                            offset = opaque(offsets[at // ROWS])
                        source = x + now * 64 + offset.to(gl.uint32)
                        wgmma_stages.copy_tokens(stage + place, source, left, at, PLAN)
            pipeline.producer_commit(barriers, state)
            state = pipeline.advance(state, PLAN.stages)
        expert, first, pairs = following
    pipeline.producer_acquire(barriers, state)
    pipeline.announce(barriers, state, tiles, pairs > 0, factors, SPEC.factors)
    pipeline.producer_commit(barriers, state)
    async_copy.commit_group()
    async_copy.wait_group(0)
    exit_warp()


@gluon.jit
def _records(shared: gl.tuple, state: gl.tuple, SPEC: gl.constexpr, PLAN: gl.constexpr) -> gl.tuple:
    stages, barriers, _ = shared
    pipeline.consumer_wait(barriers, state)
    hopper.fence_async_shared()  # cp.async wrote the tokens, and wgmma reads them through another proxy
    return wgmma_stages.load_records(stages + state[0] * wgmma_stages.stage_bytes(SPEC, PLAN), SPEC, PLAN)


@gluon.jit
def _operand(
    records: gl.tuple, table: gl.tensor, TILE: gl.constexpr, dtype: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    if dtype == gl.float8e4nv:
        return fp8_registers(records[TILE], records[2], table, TILE)
    else:
        return weight_registers(records[TILE], records[2], TILE, dtype, SPEC)


@gluon.jit
def _mainloop(
    shared: gl.tuple, state: gl.tuple, records: gl.tuple, acc: gl.tuple, steps: gl.tensor, dtype: gl.constexpr,
    BLOCK_N: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The sums of the first BLOCK_N pairs. While a step's wgmma drains, the next records load, of this item or not."""
    USED: gl.constexpr = BLOCK_N // 8
    stages, barriers, table = shared
    acc0, acc1 = acc[0][:USED], acc[1][:USED]
    for step in range(gl.maximum(steps, 1)):  # known to run
        tokens_16 = (stages >> 4) + state[0] * (wgmma_stages.stage_bytes(SPEC, PLAN) // 16)
        acc0 = warpgroup.multiply(_operand(records, table, 0, dtype, SPEC), tokens_16, acc0, step, dtype)
        acc1 = warpgroup.multiply(_operand(records, table, 1, dtype, SPEC), tokens_16, acc1, step, dtype)
        following = pipeline.advance(state, PLAN.stages)
        records = _records(shared, following, SPEC, PLAN)
        done = warpgroup.wait(acc0 + acc1)
        pipeline.consumer_release(barriers, state)
        state, acc0, acc1 = following, done[:USED], done[USED:]
    return state, records, (acc0 + acc[0][USED:], acc1 + acc[1][USED:])


@gluon.jit
def _sums(acc: gl.tuple, START: gl.constexpr) -> gl.tensor:
    return store.by_warp(warpgroup.as_matrix(acc[0], START), warpgroup.as_matrix(acc[1], START))


@gluon.jit
def _epilogue_operands(
    bias: gl.tensor, input_weights: gl.tensor, acc: gl.tuple, expert: gl.tensor, target: gl.tuple, PLAN: gl.constexpr
) -> gl.tuple:
    """Any bias; and any input weights, in a register for every 32 pairs, of which lane i has pair i."""
    _, groups, group, first, pairs = target
    biases: gl.tuple = () if bias is None else (store.load_bias(bias, _sums(acc, 0), expert, group, groups),)
    weights: gl.tuple = ()
    if input_weights is not None:
        lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, False, 1)
        for at in gl.static_range(0, _widest(PLAN), 32):
            weights += (gl.load(input_weights + first + lane + at, lane < pairs - at, 0.0),)
    return biases, weights


@gluon.jit
def _epilogue(
    acc: gl.tuple, factors: gl.tuple, operands: gl.tuple, target: gl.tuple, SPEC: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """16 pairs at a time, as far as the tile has any."""
    biases, by_lane = operands
    for at in gl.static_range(0, _widest(PLAN), 16):
        if at == 0 or opaque(target[4]) > at:
            sums = _sums(acc, at)
            if len(by_lane) == 0:
                weights = None
            else:
                given = by_lane[at // 32], store.pairs_of(sums) + at % 32
                weights = gl.inline_asm_elementwise(_SHUFFLE, "=f,f,r", given, gl.float32, False, 1)
            store.store_tile(sums, factors, weights, None if len(biases) == 0 else biases[0], target, at, SPEC)


@gluon.jit
def _consumers(
    shared: gl.tuple, work: gl.tuple, out: gl.tensor, bias: gl.tensor, input_weights: gl.tensor, dtype: gl.constexpr,
    SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    groups, steps, _ = work
    state, turn = (gl.to_tensor(0), gl.to_tensor(0)), 0
    records = _records(shared, state, SPEC, PLAN)
    tile, factors = pipeline.announced(shared[1], state, SPEC.factors)
    acc = warpgroup.zeros(_widest(PLAN)), warpgroup.zeros(_widest(PLAN))
    while tile[2] > 0:
        expert, first, pairs = tile
        target = out, groups, _item(work, turn)[1], first, pairs
        if not _is_tight(PLAN):  # they load during the mainloop
            operands = _epilogue_operands(bias, input_weights, acc, expert, target, PLAN)
        for index in gl.static_range(_widths(PLAN)):
            if (pairs > _width(PLAN, index - 1)) & (pairs <= _width(PLAN, index)):
                state, records, acc = _mainloop(
                    shared, state, records, acc, steps, dtype, _width(PLAN, index), SPEC, PLAN
                )
        if _is_tight(PLAN):
            operands = _epilogue_operands(bias, input_weights, acc, expert, target, PLAN)
        _epilogue(acc, factors, operands, target, SPEC, PLAN)
        turn += 1
        tile, factors = pipeline.announced(shared[1], state, SPEC.factors)
    exit_warp()


@gluon.jit
def wgmma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, slots: gl.tensor, row_to_token: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    capacity: gl.tensor, SPEC: gl.constexpr, PLAN: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Without `row_to_token`, x is in sorted order, as `out` is."""
    dtype: gl.constexpr = x.dtype.element_ty
    stages, table = wgmma_stages.locate(SPEC, PLAN), make_table(dtype)
    barriers = pipeline.create(PLAN.stages)
    hopper.fence_async_shared()  # bulk copies reach the barriers through another proxy
    blocks = ((groups + 7) // 8).to(gl.int64)
    work = groups, steps, gl.inline_asm_elementwise(_RECIPROCAL, "=l,l", [blocks], gl.int64, False, 1)
    pdl.wait(PDL)
    gl.warp_specialize(
        [
            (
                _producer,
                (stages, barriers, work, tiles, capacity, x, weights, factors, slots, row_to_token, SPEC, PLAN),
            ),
            (_consumers, ((stages, barriers, table), work, out, bias, input_weights, dtype, SPEC, PLAN)),
        ],
        [8],
        [_consumer_registers(PLAN)],
    )
