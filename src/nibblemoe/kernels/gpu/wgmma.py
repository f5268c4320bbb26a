"""Many pairs an expert, on Hopper: weights are decoded into the register operand of wgmma.

One persistent program a multiprocessor works through items of 256 rows by one tile of pairs. Four warps copy each
step's weights and tokens into a ring of shared memory. Two warpgroups multiply 128 rows each and are free to drift
apart, so one's epilogue hides behind the other's products. The multiplying code exists once for each width of tile,
and an item runs the narrowest that holds its pairs.

A warpgroup's two tiles take turns: one is decoded while the other's wgmma runs. No wgmma is in flight across the
loop's back edge, where ptxas would reuse its operand registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from nibblemoe.kernels.gpu import chain
from nibblemoe.kernels.gpu.fp8 import make_table
from nibblemoe.kernels.gpu.product import load_factors
from nibblemoe.kernels.gpu.sort import read_tile
from nibblemoe.kernels.gpu.staging import (
    allocate_records,
    axes,
    copy_async,
    copy_records,
    load_records,
    locate_records,
    opaque,
    operand,
    operand_layout,
    store_sums,
    token_copy_layout,
    token_shared_layout,
)
from nibblemoe.kernels.plan import Wgmma

WARPS = 4  # in each of the three roles
GROUPS = 8  # of 32 rows, in an item
_REGISTERS = gl.constexpr(232)  # of a multiplying thread, which leaves a copying one 40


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


@gluon.jit
def _item(work: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """Programs take items in turn, back and forth, which evens out a list that runs from wide to narrow."""
    tiles, capacity, groups, _ = work
    programs, blocks = gl.num_programs(0), (groups + 7) // 8
    item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    expert, first, pairs = read_tile(tiles, item // blocks, capacity)
    return expert, first, pairs, item % blocks * 8


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _token_rows(
    ring: gl.tuple, stage: gl.tensor, START: gl.constexpr, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    if START < 128:
        return ring[2].index(stage).slice(START, COUNT)
    else:
        return ring[3].index(stage).slice(START - 128, COUNT)


@gluon.jit
def _copy(
    ring: gl.tuple, barriers: gl.tuple, work: gl.tuple, x: gl.tensor, weights: gl.tensor, sources: gl.tensor,
    P: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    _, _, groups, steps = work
    full, empty = barriers
    CHUNKS: gl.constexpr = (_width(PLAN, _widths(PLAN) - 1) + 31) // 32
    stage, phase, turn = 0, 1, 0
    expert, first, pairs, group = _item(work, turn)
    while pairs > 0:
        turn += 1
        following = _item(work, turn)
        located = locate_records(weights, expert, group, groups, steps, 8, P)
        pair, column = axes(32, 64, token_copy_layout(x.dtype.element_ty))
        offsets: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            place = opaque(first + 32 * chunk) + pair
            token = place if sources is None else gl.load(sources + place, pair < pairs - 32 * chunk, 0)
            offsets += (token * steps * 64 + column,)
        for step in range(steps):
            now, left = opaque(step), opaque(pairs) - pair
            mbarrier.wait(empty.index(stage), phase)
            copy_records(ring, stage, located, now, P)
            for chunk in gl.static_range(CHUNKS):
                if chunk == 0 or pairs > 32 * chunk:
                    source = x + (offsets[chunk] + now * 64).to(gl.uint32)
                    copy_async(_token_rows(ring, stage, 32 * chunk, 32), source, left > 32 * chunk)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage, phase = _advance(stage, phase, PLAN.stages)
        expert, first, pairs, group = following
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _start(a: gl.tensor, ring: gl.tuple, stage: gl.tensor, sums: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    running: gl.tuple = ()
    for part in gl.static_range(_parts(WIDTH)):
        tokens = _token_rows(ring, stage, _part_start(WIDTH, part), _part_width(WIDTH, part)).permute((1, 0))
        same = gl.convert_layout(a, operand_layout(0, _sums_layout(WIDTH, part, a.dtype), a.dtype), assert_trivial=True)
        running += (hopper.warpgroup_mma(same, tokens, sums[part], is_async=True),)
    return running


@gluon.jit
def _multiply_steps(
    ring: gl.tuple, barriers: gl.tuple, state: gl.tuple,
    STEPS: gl.constexpr, HALF: gl.constexpr, WIDTH: gl.constexpr, P: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Add the next STEPS stages to the sums. Copies land in order, so one wait and one fence serve them all."""
    full, empty = barriers
    stage, phase, sums0, sums1 = state
    PARTS: gl.constexpr = _parts(WIDTH)
    dtype: gl.constexpr = ring[2].dtype
    layout: gl.constexpr = _sums_layout(WIDTH, 0, dtype)
    stages: gl.tuple = (stage,)
    for _ in gl.static_range(STEPS - 1):
        stage, phase = _advance(stage, phase, PLAN.stages)
        stages += (stage,)
    mbarrier.wait(full.index(stage), phase)
    hopper.fence_async_shared()  # cp.async wrote the tokens, and wgmma reads them through another proxy
    for step in gl.static_range(STEPS):
        codes, scales = ring[0].index(stages[step]), ring[1].index(stages[step])
        records = load_records(codes.slice(4 * HALF, 4), scales.slice(4 * HALF, 4), P)
        if step > 0:
            sums0 = _wait(PARTS, sums0)
        sums0 = _start(operand(records, ring[4], 0, dtype, layout, P), ring, stages[step], sums0, WIDTH)
        if step > 0:
            sums1 = _wait(PARTS, sums1)
        sums1 = _start(operand(records, ring[4], 1, dtype, layout, P), ring, stages[step], sums1, WIDTH)
    done = hopper.warpgroup_mma_wait(0, sums0 + sums1)
    for step in gl.static_range(STEPS):
        mbarrier.arrive(empty.index(stages[step]))
    stage, phase = _advance(stage, phase, PLAN.stages)
    return stage, phase, done[:PARTS], done[PARTS:]


@gluon.jit
def _wait(PENDING: gl.constexpr, running: gl.tuple) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(PENDING, running)
    return (done,) if len(running) == 1 else done


@gluon.jit
def _multiply_item(
    ring: gl.tuple, barriers: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, item: gl.tuple,
    target: gl.tuple, factors: gl.tuple, HALF: gl.constexpr, WIDTH: gl.constexpr, P: gl.constexpr, PLAN: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    PARTS: gl.constexpr = _parts(WIDTH)
    zeros: gl.tuple = ()
    for part in gl.static_range(PARTS):
        zeros += (gl.zeros([64, _part_width(WIDTH, part)], gl.float32, _sums_layout(WIDTH, part, ring[2].dtype)),)
    state = stage, phase, zeros, zeros
    for _ in range(steps // PLAN.at_once):
        state = _multiply_steps(ring, barriers, state, gl.constexpr(PLAN.at_once), HALF, WIDTH, P, PLAN)
    stage, phase, sums0, sums1 = state
    expert, first, pairs, group = item
    for part in gl.static_range(PARTS):
        store_sums(
            sums0[part], sums1[part], target, factors, expert, group + 4 * HALF,
            first + _part_start(WIDTH, part), pairs - _part_start(WIDTH, part), P,
        )  # fmt: skip
    return stage, phase


@gluon.jit
def _multiply(
    ring: gl.tuple, barriers: gl.tuple, work: gl.tuple, factors: gl.tensor, out: gl.tensor, bias: gl.tensor,
    input_weights: gl.tensor, HALF: gl.constexpr, P: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    _, _, groups, steps = work
    stage, phase, turn = 0, 0, 0
    item = _item(work, turn)
    while item[2] > 0:
        turn += 1
        following = _item(work, turn)
        factor = load_factors(factors, item[0], P)
        for index in gl.static_range(_widths(PLAN)):
            if (item[2] > _width(PLAN, index - 1)) & (item[2] <= _width(PLAN, index)):
                stage, phase = _multiply_item(
                    ring, barriers, stage, phase, steps, item, (out, bias, input_weights, groups), factor,
                    HALF, _width(PLAN, index), P, PLAN,
                )  # fmt: skip
        item = following


@gluon.jit
def wgmma_gemm(
    x: gl.tensor, weights: gl.tensor, factors: gl.tensor, bias: gl.tensor, sources: gl.tensor,
    input_weights: gl.tensor, tiles: gl.tensor, out: gl.tensor, groups: gl.tensor, steps: gl.tensor,
    capacity: gl.tensor, P: gl.constexpr, PLAN: gl.constexpr,
) -> None:  # fmt: skip
    """Without `sources`, x is in sorted order, as `out` is."""
    STAGES: gl.constexpr = PLAN.stages
    swizzled: gl.constexpr = token_shared_layout(x.dtype.element_ty)
    ring = allocate_records(STAGES, 8, P) + (
        gl.allocate_shared_memory(x.dtype.element_ty, [STAGES, 128, 64], swizzled),
        gl.allocate_shared_memory(x.dtype.element_ty, [STAGES, 32, 64], swizzled),
        make_table(x.dtype.element_ty),
    )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=128)
        mbarrier.init(empty.index(stage), count=2)
    chain.wait(True)
    barriers, work = (full, empty), (tiles, capacity, groups, steps)
    gl.warp_specialize(
        [
            (_copy, (ring, barriers, work, x, weights, sources, P, PLAN)),
            (_multiply, (ring, barriers, work, factors, out, bias, input_weights, 0, P, PLAN)),
            (_multiply, (ring, barriers, work, factors, out, bias, input_weights, 1, P, PLAN)),
        ],
        [4, 4],
        [_REGISTERS, _REGISTERS],
    )
