"""Many rows a sequence, on Hopper: one persistent program an SM takes tiles of 128 rows through their keys.

A producer warpgroup runs ahead into the next tile, and two consumers take 64 rows each. A step's softmax runs while
the tensor cores accumulate the step before it, so keys and values come in the order K0, K1, V0, K2, V1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from nibblemoe.kernels.gpu.attention import producer, tiles
from nibblemoe.kernels.gpu.gemm.staging import operand_layout, token_copy_layout, token_shared_layout
from nibblemoe.kernels.gpu.runtime import pdl, pipeline
from nibblemoe.kernels.gpu.runtime.primitives import axes, barrier, exit_warp, opaque, uniform

_REGISTERS = gl.constexpr(224)  # of a consumer thread, which leaves a producer 56


@gluon.constexpr_function
def _acc_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _wait_for(barriers: gl.tensor, state: gl.tuple) -> None:
    pipeline.consumer_wait(barriers, state)
    hopper.fence_async_shared()  # cp.async wrote the tile, and wgmma reads it through another proxy


@gluon.jit
def _pinned(values: gl.tensor) -> gl.tensor:
    """Makes the optimiser compute `values` here, and not where they are next used."""
    return gl.inline_asm_elementwise("", "=f,0", [values], gl.float32, False, 1)


@gluon.jit
def _start_scores(shared: gl.tuple, half: gl.tensor, state: gl.tuple, L: gl.constexpr) -> gl.tensor:
    rows = shared[0].index(opaque(half))  # or its descriptors stay in the uniform registers, and other values spill
    unused = gl.full([64, L.block_n], 0, gl.float32, _acc_layout(L.block_n))
    return hopper.warpgroup_mma(rows, shared[1].index(state[0]).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _mask(scores: gl.tensor, work: gl.tuple, holes: gl.tensor, start: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Most steps mask nothing, and skip all of this."""
    _, span, window, blocks = work
    row, key = axes(64, L.block_n, _acc_layout(L.block_n))
    start = opaque(start)  # or each bound below becomes a counter of the loop, in a register of its own
    if start < window[3]:
        scores = tiles.mask_scores(scores, work, row, key, start, True, L)
    if start + L.block_n > window[4]:
        scores = tiles.mask_scores(scores, work, row, key, start, False, L)
    if holes:
        for at in range(start // L.block_size * L.block_size, start + L.block_n, L.block_size):
            if not tiles.exists(tiles.block_ids(span, gl.maximum(at, span[1]), L), blocks):
                first = opaque(at - start)
                inside = tiles.before(key, first + L.block_size) & ~tiles.before(key, first)
                scores = gl.where(inside, float("-inf"), scores)
    return scores


@gluon.jit
def _attend(
    half: gl.tensor, scale: gl.tensor, work: gl.tuple, holes: gl.tensor, shared: gl.tuple, state: gl.tuple,
    L: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The result for 64 rows, and the state after their steps."""
    _, stages, barriers = shared
    STAGES: gl.constexpr = stages.shape[0]
    OPERAND: gl.constexpr = operand_layout(0, _acc_layout(L.head_size), stages.dtype)
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, _acc_layout(L.block_n))
    ACC_ROWS: gl.constexpr = gl.SliceLayout(1, _acc_layout(L.head_size))
    begin, last = producer.steps(work[1], L)
    begin, last = uniform(begin), uniform(last)
    _wait_for(barriers, state)
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(shared, half, state, L),))
    pipeline.consumer_release(barriers, state)
    row_max, row_sum = gl.full([64], tiles.LOWEST, gl.float32, SCORE_ROWS), gl.zeros([64], gl.float32, SCORE_ROWS)
    scores = _mask(scores, work, holes, begin, L)
    new_probs, rescale, row_max, row_sum = tiles.online_softmax(scores, scale, row_max, row_sum)
    probs = gl.convert_layout(new_probs.to(stages.dtype), OPERAND, assert_trivial=True)
    acc = gl.full([64, L.head_size], 0, gl.float32, _acc_layout(L.head_size))
    state = pipeline.advance(state, STAGES)
    _wait_for(barriers, state)
    for start in range(begin + L.block_n, last + 1, L.block_n):
        qk = _start_scores(shared, half, state, L)
        for_values = pipeline.advance(state, STAGES)
        _wait_for(barriers, for_values)
        pv = hopper.warpgroup_mma(probs, stages.index(for_values[0]), acc, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, (qk,))
        pipeline.consumer_release(barriers, state)
        scores = _mask(scores, work, holes, start, L)
        new_probs, rescale, row_max, row_sum = tiles.online_softmax(scores, scale, row_max, row_sum)
        new_probs = _pinned(new_probs)
        state = pipeline.advance(for_values, STAGES)
        _wait_for(barriers, state)  # its branch also keeps ptxas from waiting for `acc` before the softmax
        acc, probs = hopper.warpgroup_mma_wait(0, (pv, probs))
        pipeline.consumer_release(barriers, for_values)
        acc *= gl.convert_layout(rescale, ACC_ROWS, assert_trivial=True)[:, None]
        probs = gl.convert_layout(new_probs.to(stages.dtype), OPERAND, assert_trivial=True)
    pv = hopper.warpgroup_mma(probs, stages.index(state[0]), acc, is_async=True)
    acc, probs = hopper.warpgroup_mma_wait(0, (pv, probs))
    pipeline.consumer_release(barriers, state)
    result = tiles.normalise(acc, gl.convert_layout(row_sum, ACC_ROWS, assert_trivial=True))
    return result, pipeline.advance(state, STAGES)


@gluon.jit
def _consumer(
    out: gl.tensor, scale: gl.tensor, blocks: gl.tensor, tables: gl.tensor, left: gl.tensor, ahead: gl.tensor,
    shared: gl.tuple, HALF: gl.constexpr, L: gl.constexpr,
) -> None:  # fmt: skip
    halves, zero = shared[0], gl.to_tensor(0)
    state, query_state = (zero, zero), (zero, zero)
    whole = producer.next_tile(shared, query_state)
    while uniform(whole[3]) > 0:
        tile, half = (whole[0], whole[1], whole[2] + 64 * HALF, whole[3] - 64 * HALF), 2 * query_state[0] + HALF
        span, window, holes = producer.keys_of_tile(shared, query_state, tables, left, ahead)
        result, state = _attend(half, scale, (tile, span, window, blocks), holes, shared, state, L)

        rows = halves.index(half)
        rows.store(result.to(rows.dtype))  # through the queries' buffer, so that a lane stores 16 bytes at once
        barrier()
        row, column = axes(64, L.head_size, token_copy_layout(rows.dtype))
        row = opaque(row)
        place = tiles.row_offsets(tile, row, L.kv_heads * L.group, L)
        gl.store(out + place * L.head_size + column, rows.load(token_copy_layout(rows.dtype)), row < tile[3])
        pipeline.consumer_release(producer.query_pipeline(shared), query_state)
        query_state = pipeline.advance(query_state, halves.shape[0] // 2)
        whole = producer.next_tile(shared, query_state)
    exit_warp()


@gluon.jit
def wgmma_attention(
    query: gl.tensor, keys: gl.tensor, values: gl.tensor, tables: gl.tensor, lengths: gl.tensor, offsets: gl.tensor,
    out: gl.tensor, tokens: gl.tensor, sequences: gl.tensor, blocks: gl.tensor, query_stride: gl.tensor,
    table_stride: gl.tensor, capacity: gl.tensor, left: gl.tensor, ahead: gl.tensor, scale: gl.tensor,
    items: gl.tensor, taken: gl.tensor, L: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """`taken` is a counter, which must start at 0 if there are more than two items a program."""
    dtype: gl.constexpr = query.dtype.element_ty
    QUERY_STAGES: gl.constexpr = 1 if L.head_size == 256 else 2
    shared = (
        gl.allocate_shared_memory(dtype, [2 * QUERY_STAGES, 64, L.head_size], token_shared_layout(dtype)),
        gl.allocate_shared_memory(dtype, [STAGES, L.block_n, L.head_size], token_shared_layout(dtype)),
        pipeline.create(STAGES + QUERY_STAGES),
    )
    batch = tables, lengths, tokens, sequences, table_stride, capacity, left, ahead
    pdl.wait(PDL)
    gl.warp_specialize(
        [
            (producer.produce, ((query, query_stride, keys, values), blocks, items, taken, offsets, batch, shared, L)),
            (_consumer, (out, scale, blocks, tables, left, ahead, shared, 0, L)),
            (_consumer, (out, scale, blocks, tables, left, ahead, shared, 1, L)),
        ],
        [4, 4],
        [_REGISTERS, _REGISTERS],
    )
