"""Many pairs an expert, on Hopper: weights are decoded into the register operand of wgmma.

One persistent program a multiprocessor works through items of 256 rows by one tile of pairs. Four warps copy each
step's weights and tokens into a ring of shared memory. Two warpgroups multiply 128 rows each and are free to drift
apart, so one's epilogue hides behind the other's products. The multiplying code exists once for each width of tile,
and an item runs the narrowest that holds its pairs.

A warpgroup's second tile is decoded while the first one's wgmma runs. No wgmma is in flight across the loop's back
edge, where ptxas would reuse its operand registers. An item's description comes through the ring with its first
stage, so the multiplying warps never wait for global memory; an empty item ends the work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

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
from nibblemoe.kernels.gpu.runtime import pipeline as ring
from nibblemoe.kernels.gpu.runtime.primitives import axes, end_role, opaque
from nibblemoe.kernels.gpu.runtime.tile_list import read_tile
from nibblemoe.kernels.tuning.fp4 import Wgmma

WARPS = 4  # in each of the three roles
GROUPS = 8  # of 32 rows, in an item
_REGISTERS = gl.constexpr(232)  # of a multiplying thread, which leaves a copying one 40
_RECIPROCAL = gl.constexpr("div.u64 $0, 1 << 40, $1; add.u64 $0, $0, 1;")  # as PTX, so that it runs once, and early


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
def _sums_layout(width: int, part: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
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
def _copy(
    buffers: gl.tuple, control: gl.tensor, work: gl.tuple, tiles: gl.tensor, capacity: gl.tensor, x: gl.tensor,
    weights: gl.tensor, factors: gl.tensor, sources: gl.tensor, P: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    groups, steps, _ = work
    CHUNKS: gl.constexpr = _widest(PLAN) // 32
    cursor, turn = (gl.to_tensor(0), gl.to_tensor(0)), 0
    tile, group = _item(work, turn)
    expert, first, pairs = read_tile(tiles, tile, capacity)
    while pairs > 0:
        located = locate_records(weights, expert, group, groups, steps, 8, P)
        pair, column = axes(32, 64, token_copy_layout(x.dtype.element_ty))
        offsets: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            place = opaque(first + 32 * chunk) + pair
            token = place if sources is None else gl.load(sources + place, pair < pairs - 32 * chunk, 0)
            offsets += (token * steps * 64 + column,)
        ring.wait_until_free(control, cursor)
        ring.announce(control, cursor, tiles + tile, pairs > 0, factors + expert * P.matrices, P.matrices)
        turn += 1
        tile, group = _item(work, turn)
        following = read_tile(tiles, tile, capacity)
        for step in range(steps):
            now, left = opaque(step), opaque(pairs) - pair
            ring.wait_until_free(control, cursor)
            copy_records(buffers, cursor[0], located, now, P)
            for chunk in gl.static_range(CHUNKS):
                if chunk == 0 or pairs > 32 * chunk:
                    source = x + (offsets[chunk] + now * 64).to(gl.uint32)
                    copy_async(_token_rows(buffers, cursor[0], 32 * chunk, 32), source, left > 32 * chunk)
            ring.fill(control, cursor)
            cursor = ring.advance(cursor, PLAN.stages)
        expert, first, pairs = following
    ring.wait_until_free(control, cursor)
    ring.announce(control, cursor, tiles, pairs > 0, factors, P.matrices)
    ring.fill(control, cursor)
    async_copy.commit_group()
    async_copy.wait_group(0)
    end_role()


@gluon.jit
def _start(a: gl.tensor, buffers: gl.tuple, stage: gl.tensor, sums: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    dtype: gl.constexpr = buffers[2].dtype
    running: gl.tuple = ()
    for part in gl.static_range(_parts(WIDTH)):
        tokens = _token_rows(buffers, stage, _part_start(WIDTH, part), _part_width(WIDTH, part)).permute((1, 0))
        same = gl.convert_layout(a, operand_layout(0, _sums_layout(WIDTH, part, dtype), dtype), assert_trivial=True)
        running += (hopper.warpgroup_mma(same, tokens, sums[part], is_async=True),)
    return running


@gluon.jit
def _records(buffers: gl.tuple, control: gl.tensor, cursor: gl.tuple, HALF: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    ring.wait_until_full(control, cursor)
    codes, scales = buffers[0].index(cursor[0]), buffers[1].index(cursor[0])
    return load_records(codes.slice(4 * HALF, 4), scales.slice(4 * HALF, 4), P)


@gluon.jit
def _multiply_step(
    buffers: gl.tuple, control: gl.tensor, state: gl.tuple,
    HALF: gl.constexpr, WIDTH: gl.constexpr, P: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Add one stage to the sums. While the last wgmma drains, the next stage's weights load, of this item or not."""
    cursor, records, sums0, sums1 = state
    dtype: gl.constexpr = buffers[2].dtype
    layout: gl.constexpr = _sums_layout(WIDTH, 0, dtype)
    hopper.fence_async_shared()  # cp.async wrote the tokens, and wgmma reads them through another proxy
    sums0 = _start(operand(records, buffers[4], 0, dtype, layout, P), buffers, cursor[0], sums0, WIDTH)
    sums1 = _start(operand(records, buffers[4], 1, dtype, layout, P), buffers, cursor[0], sums1, WIDTH)
    following = ring.advance(cursor, PLAN.stages)
    records = _records(buffers, control, following, HALF, P)
    done = hopper.warpgroup_mma_wait(0, sums0 + sums1)
    ring.release(control, cursor)
    return following, records, done[: _parts(WIDTH)], done[_parts(WIDTH) :]


@gluon.jit
def _halves(pieces: gl.tuple) -> gl.tuple:
    halves: gl.tuple = ()
    for index in gl.static_range(len(pieces)):
        halves += gl.split(pieces[index].reshape(64, 2, pieces[index].shape[1] // 2).permute(0, 2, 1))
    return halves


@gluon.jit
def _store(
    sums0: gl.tensor, sums1: gl.tensor, target: gl.tuple, factors: gl.tuple, place: gl.tuple, P: gl.constexpr
) -> None:
    """A long epilogue takes 16 pairs at a time, behind branches: ptxas would start all of it at once, and spill."""
    expert, group, first, pairs = place
    if P.long_epilogue:
        pieces0, pieces1 = (sums0,), (sums1,)
        for level in gl.static_range(3):
            if sums0.shape[1] > 16 << level:
                pieces0, pieces1 = _halves(pieces0), _halves(pieces1)
        for index in gl.static_range(len(pieces0)):
            if opaque(pairs) > 16 * index:
                done = 16 * index
                store_sums(
                    pieces0[index], pieces1[index], target, factors, expert, group, first + done, pairs - done, P
                )
    else:
        store_sums(sums0, sums1, target, factors, expert, group, first, pairs, P)


@gluon.jit
def _multiply_item(
    buffers: gl.tuple, control: gl.tensor, cursor: gl.tuple, records: gl.tuple, steps: gl.tensor, item: gl.tuple,
    target: gl.tuple, HALF: gl.constexpr, WIDTH: gl.constexpr, P: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    PARTS: gl.constexpr = _parts(WIDTH)
    zeros: gl.tuple = ()
    for part in gl.static_range(PARTS):
        zeros += (gl.zeros([64, _part_width(WIDTH, part)], gl.float32, _sums_layout(WIDTH, part, buffers[2].dtype)),)
    state = cursor, records, zeros, zeros
    for _ in range(gl.maximum(steps, 1)):  # known to run, which saves clearing the sums twice
        state = _multiply_step(buffers, control, state, HALF, WIDTH, P, PLAN)
    cursor, records, sums0, sums1 = state
    tile, factors, group = item
    expert, first, pairs = tile
    for part in gl.static_range(PARTS):
        place = expert, group + 4 * HALF, first + _part_start(WIDTH, part), pairs - _part_start(WIDTH, part)
        _store(sums0[part], sums1[part], target, factors, place, P)
    return cursor, records


@gluon.jit
def _multiply(
    buffers: gl.tuple, control: gl.tensor, work: gl.tuple, out: gl.tensor, bias: gl.tensor, input_weights: gl.tensor,
    HALF: gl.constexpr, P: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    groups, steps, _ = work
    cursor, turn = (gl.to_tensor(0), gl.to_tensor(0)), 0
    records = _records(buffers, control, cursor, HALF, P)
    tile, factors = ring.announced(control, cursor, P.matrices)
    while tile[2] > 0:
        item = tile, factors, _item(work, turn)[1]
        for index in gl.static_range(_widths(PLAN)):
            if (tile[2] > _width(PLAN, index - 1)) & (tile[2] <= _width(PLAN, index)):
                cursor, records = _multiply_item(
                    buffers, control, cursor, records, steps, item, (out, bias, input_weights, groups),
                    HALF, _width(PLAN, index), P, PLAN,
                )  # fmt: skip
        turn += 1
        tile, factors = ring.announced(control, cursor, P.matrices)
    end_role()


@gluon.jit
def wgmma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, sources: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    capacity: gl.tensor, P: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    """Without `sources`, x is in sorted order, as `out` is."""
    STAGES: gl.constexpr = PLAN.stages
    dtype: gl.constexpr = x.dtype.element_ty
    buffers = allocate_records(STAGES, 8, P) + (
        gl.allocate_shared_memory(dtype, [STAGES, _part_width(_widest(PLAN), 0), 64], token_shared_layout(dtype)),
        gl.allocate_shared_memory(dtype, [STAGES, 32, 64], token_shared_layout(dtype)),
        make_table(dtype),
    )
    control = ring.create(STAGES)
    blocks = ((groups + 7) // 8).to(gl.int64)
    work = groups, steps, gl.inline_asm_elementwise(_RECIPROCAL, "=l,l", [blocks], gl.int64, False, 1)
    chain.wait(True)
    gl.warp_specialize(
        [
            (_copy, (buffers, control, work, tiles, capacity, x, weights, factors, sources, P, PLAN)),
            (_multiply, (buffers, control, work, out, bias, input_weights, 0, P, PLAN)),
            (_multiply, (buffers, control, work, out, bias, input_weights, 1, P, PLAN)),
        ],
        [4, 4],
        [_REGISTERS, _REGISTERS],
    )
