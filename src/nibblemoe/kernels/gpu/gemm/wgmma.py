"""Many pairs an expert, on Hopper: weights are dequantised into the register operand of wgmma.

The kernel is persistent and warp-specialised. A program works through items of 256 rows by one tile of pairs. The
producer warpgroup copies each step's weights and tokens into a shared-memory pipeline. Two consumers multiply 128 rows
each and are free to drift apart, so one's epilogue hides behind the other's mainloop. The mainloop exists once for each
BLOCK_N, and an item runs the narrowest that holds its pairs.

A consumer's second tile is dequantised while the first one's wgmma runs. No wgmma is in flight across the loop's back
edge, where ptxas would reuse its operand registers. An item's description comes through the pipeline with its first
stage, so the consumers never wait for global memory; an empty item ends the work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibblemoe.kernels.gpu.gemm.common import slot_of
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
from nibblemoe.kernels.gpu.runtime import pdl, pipeline
from nibblemoe.kernels.gpu.runtime.primitives import axes, exit_warp, opaque
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile
from nibblemoe.kernels.tuning.plans import Wgmma

WARPS = 4  # in each of the three roles
GROUPS = 8  # of 32 rows, in an item
_RECIPROCAL = gl.constexpr("div.u64 $0, 1 << 40, $1; add.u64 $0, $0, 1;")  # as PTX, so that it runs once, and early


def registers(plan: Wgmma) -> int | None:
    """Of a thread as the kernel starts, if it must leave room for another program."""
    return None if plan.programs == 1 else 80


@gluon.constexpr_function
def _is_tight(plan: Wgmma) -> bool:
    """Whether its accumulators leave the producer few registers."""
    return plan.widths[-1] > 160


@gluon.constexpr_function
def _consumer_registers(plan: Wgmma) -> int:
    """A producer has the rest: 32 where an SM has two programs, 24 beside the widest tiles, and else 40."""
    return 104 if plan.programs == 2 else 240 if _is_tight(plan) else 232


@gluon.constexpr_function
def _parts(width: int) -> int:
    """Tensors are powers of two, so a width is multiplied as the sum of its binary digits."""
    return width.bit_count()


@gluon.constexpr_function
def _part_width(width: int, part: int) -> int:
    return [1 << bit for bit in range(8, 2, -1) if width >> bit & 1][part]


@gluon.constexpr_function
def _part_start(width: int, part: int) -> int:
    return width & -2 * _part_width(width, part)


@gluon.constexpr_function
def _acc_layout(width: int, part: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _part_width(width, part), 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def _width(plan: Wgmma, index: int) -> int:
    return plan.widths[index] if index >= 0 else 0


@gluon.constexpr_function
def _widths(plan: Wgmma) -> int:
    return len(plan.widths)


@gluon.constexpr_function
def _widest(plan: Wgmma) -> int:
    return plan.widths[-1]


@gluon.constexpr_function
def _rest(plan: Wgmma) -> int:
    """The rows of a second buffer of tokens, for what the first, a power of two, leaves of the widest tile."""
    return max(32, plan.widths[-1] - (1 << plan.widths[-1].bit_length() - 1))


@gluon.jit
def _item(work: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The tile and the first row group. Programs take items back and forth, to even out a list from wide to narrow."""
    groups, _, reciprocal = work
    programs = gl.num_programs(0)
    item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    tile = (item * reciprocal >> 40).to(gl.int32)
    return tile, item * 8 - tile * (groups + 7 & -8)


@gluon.jit
def _token_rows(
    buffers: gl.tuple, stage: gl.tensor, START: gl.constexpr, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    FIRST: gl.constexpr = buffers[2].shape[1]
    if START < FIRST:
        return buffers[2].index(stage).slice(START, COUNT)
    else:
        return buffers[3].index(stage).slice(START - FIRST, COUNT)


@gluon.jit
def _producer(
    buffers: gl.tuple, barriers: gl.tensor, work: gl.tuple, tiles: gl.tensor, capacity: gl.tensor, x: gl.tensor,
    weights: gl.tensor, factors: gl.tensor, slots: gl.tensor, row_to_token: gl.tensor,
    SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    groups, steps, _ = work
    CHUNKS: gl.constexpr = _widest(PLAN) // 32
    state, turn = (gl.to_tensor(0), gl.to_tensor(0)), 0
    tile, group = _item(work, turn)
    expert, first, pairs = read_tile(tiles, tile, capacity)
    while pairs > 0:
        located = locate_records(weights, slot_of(slots, expert), group, groups, steps, 8, SPEC)
        pair, column = axes(32, 64, token_copy_layout(x.dtype.element_ty))
        offsets: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            row = opaque(first + 32 * chunk * SPEC.row_step) + pair * SPEC.row_step
            token = row if row_to_token is None else gl.load(row_to_token + row, pair < pairs - 32 * chunk, 0)
            if not _is_tight(PLAN):
                offsets += (token * steps * 64 + column,)
            elif chunk % 2 == 0:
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
            copy_records(buffers, state[0], located, now, SPEC)
            for chunk in gl.static_range(CHUNKS):
                if chunk == 0 or pairs > 32 * chunk:
                    if _is_tight(PLAN):
                        offset = (opaque(offsets[chunk // 2]) >> chunk % 2 * 16 & 0xFFFF) * steps * 64 + column
                    else:
                        offset = offsets[chunk]
                    source = x + (offset + now * 64).to(gl.uint32)
                    copy_async(_token_rows(buffers, state[0], 32 * chunk, 32), source, left > 32 * chunk)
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
def _issue_wgmma(a: gl.tensor, buffers: gl.tuple, stage: gl.tensor, acc: gl.tuple, BLOCK_N: gl.constexpr) -> gl.tuple:
    dtype: gl.constexpr = buffers[2].dtype
    running: gl.tuple = ()
    for part in gl.static_range(_parts(BLOCK_N)):
        tokens = _token_rows(buffers, stage, _part_start(BLOCK_N, part), _part_width(BLOCK_N, part)).permute((1, 0))
        same = gl.convert_layout(a, operand_layout(0, _acc_layout(BLOCK_N, part, dtype), dtype), assert_trivial=True)
        running += (hopper.warpgroup_mma(same, tokens, acc[part], is_async=True),)
    return running


@gluon.jit
def _records(
    buffers: gl.tuple, barriers: gl.tensor, state: gl.tuple, HALF: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    pipeline.consumer_wait(barriers, state)
    codes, scales = buffers[0].index(state[0]), buffers[1].index(state[0])
    return load_records(codes.slice(4 * HALF, 4), scales.slice(4 * HALF, 4), SPEC)


@gluon.jit
def _mainloop_step(
    buffers: gl.tuple, barriers: gl.tensor, carried: gl.tuple,
    HALF: gl.constexpr, BLOCK_N: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Accumulate one stage. While the last wgmma drains, the next stage's weights load, of this item or not."""
    state, records, acc0, acc1 = carried
    dtype: gl.constexpr = buffers[2].dtype
    layout: gl.constexpr = _acc_layout(BLOCK_N, 0, dtype)
    hopper.fence_async_shared()  # cp.async wrote the tokens, and wgmma reads them through another proxy
    acc0 = _issue_wgmma(operand(records, buffers[4], 0, dtype, layout, SPEC), buffers, state[0], acc0, BLOCK_N)
    acc1 = _issue_wgmma(operand(records, buffers[4], 1, dtype, layout, SPEC), buffers, state[0], acc1, BLOCK_N)
    following = pipeline.advance(state, PLAN.stages)
    records = _records(buffers, barriers, following, HALF, SPEC)
    done = hopper.warpgroup_mma_wait(0, acc0 + acc1)
    pipeline.consumer_release(barriers, state)
    return following, records, done[: _parts(BLOCK_N)], done[_parts(BLOCK_N) :]


@gluon.jit
def _halves(pieces: gl.tuple) -> gl.tuple:
    halves: gl.tuple = ()
    for index in gl.static_range(len(pieces)):
        halves += gl.split(pieces[index].reshape(64, 2, pieces[index].shape[1] // 2).permute(0, 2, 1))
    return halves


@gluon.jit
def _epilogue(
    acc0: gl.tensor, acc1: gl.tensor, target: gl.tuple, factors: gl.tuple, position: gl.tuple, SPEC: gl.constexpr,
    IN_PIECES: gl.constexpr,
) -> None:  # fmt: skip
    """A long epilogue takes 16 pairs at a time, behind branches: ptxas would start all of it at once, and spill."""
    expert, group, first, pairs = position
    if IN_PIECES:
        pieces0, pieces1 = (acc0,), (acc1,)
        for level in gl.static_range(3):
            if acc0.shape[1] > 16 << level:
                pieces0, pieces1 = _halves(pieces0), _halves(pieces1)
        for index in gl.static_range(len(pieces0)):
            if opaque(pairs) > 16 * index:
                done = 16 * index
                store_tile(
                    pieces0[index], pieces1[index], target, factors, expert, group, first + done, pairs - done, SPEC
                )
    else:
        store_tile(acc0, acc1, target, factors, expert, group, first, pairs, SPEC)


@gluon.jit
def _consume_item(
    buffers: gl.tuple, barriers: gl.tensor, state: gl.tuple, records: gl.tuple, steps: gl.tensor, item: gl.tuple,
    target: gl.tuple, HALF: gl.constexpr, BLOCK_N: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    PARTS: gl.constexpr = _parts(BLOCK_N)
    zeros: gl.tuple = ()
    for part in gl.static_range(PARTS):
        zeros += (gl.zeros([64, _part_width(BLOCK_N, part)], gl.float32, _acc_layout(BLOCK_N, part, buffers[2].dtype)),)
    carried = state, records, zeros, zeros
    for _ in range(gl.maximum(steps, 1)):  # known to run, which saves clearing the accumulators twice
        carried = _mainloop_step(buffers, barriers, carried, HALF, BLOCK_N, SPEC, PLAN)
    state, records, acc0, acc1 = carried
    tile, factors, group = item
    expert, first, pairs = tile
    for part in gl.static_range(PARTS):
        done = _part_start(BLOCK_N, part)
        position = expert, group + 4 * HALF, first + done * SPEC.row_step, pairs - done
        _epilogue(acc0[part], acc1[part], target, factors, position, SPEC, SPEC.long_epilogue or BLOCK_N > 160)
    return state, records


@gluon.jit
def _consumer(
    buffers: gl.tuple, barriers: gl.tensor, work: gl.tuple, out: gl.tensor, bias: gl.tensor, input_weights: gl.tensor,
    HALF: gl.constexpr, SPEC: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    groups, steps, _ = work
    state, turn = (gl.to_tensor(0), gl.to_tensor(0)), 0
    records = _records(buffers, barriers, state, HALF, SPEC)
    tile, factors = pipeline.announced(barriers, state, SPEC.factors)
    while tile[2] > 0:
        item = tile, factors, _item(work, turn)[1]
        for index in gl.static_range(_widths(PLAN)):
            if (tile[2] > _width(PLAN, index - 1)) & (tile[2] <= _width(PLAN, index)):
                state, records = _consume_item(
                    buffers, barriers, state, records, steps, item, (out, bias, input_weights, groups),
                    HALF, _width(PLAN, index), SPEC, PLAN,
                )  # fmt: skip
        turn += 1
        tile, factors = pipeline.announced(barriers, state, SPEC.factors)
    exit_warp()


@gluon.jit
def wgmma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, slots: gl.tensor, row_to_token: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    capacity: gl.tensor, SPEC: gl.constexpr, PLAN: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Without `row_to_token`, x is in sorted order, as `out` is."""
    STAGES: gl.constexpr = PLAN.stages
    dtype: gl.constexpr = x.dtype.element_ty
    buffers = allocate_records(STAGES, 8, SPEC) + (
        gl.allocate_shared_memory(dtype, [STAGES, _part_width(_widest(PLAN), 0), 64], token_shared_layout(dtype)),
        gl.allocate_shared_memory(dtype, [STAGES, _rest(PLAN), 64], token_shared_layout(dtype)),
        make_table(dtype),
    )
    barriers = pipeline.create(STAGES)
    blocks = ((groups + 7) // 8).to(gl.int64)
    work = groups, steps, gl.inline_asm_elementwise(_RECIPROCAL, "=l,l", [blocks], gl.int64, False, 1)
    pdl.wait(PDL)
    gl.warp_specialize(
        [
            (
                _producer,
                (buffers, barriers, work, tiles, capacity, x, weights, factors, slots, row_to_token, SPEC, PLAN),
            ),
            (_consumer, (buffers, barriers, work, out, bias, input_weights, 0, SPEC, PLAN)),
            (_consumer, (buffers, barriers, work, out, bias, input_weights, 1, SPEC, PLAN)),
        ],
        [4, 4],
        [_consumer_registers(PLAN), _consumer_registers(PLAN)],
    )
