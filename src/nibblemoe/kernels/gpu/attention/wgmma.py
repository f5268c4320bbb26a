"""Many rows a sequence, on Hopper: one persistent program a multiprocessor takes tiles of 128 rows through their keys.

Four warps copy (`feed`), and run ahead into the next tile. Two warpgroups multiply 64 rows each. A step's softmax runs
while the tensor cores add the step before it to the sums, so keys and values come in the order K0, K1, V0, K2, V1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from nibblemoe.kernels.gpu.attention import producer as feed
from nibblemoe.kernels.gpu.attention import tiles
from nibblemoe.kernels.gpu.gemm.staging import operand_layout, token_copy_layout, token_shared_layout
from nibblemoe.kernels.gpu.runtime import pdl as chain
from nibblemoe.kernels.gpu.runtime import pipeline as ring
from nibblemoe.kernels.gpu.runtime.primitives import axes, barrier, end_role, opaque

_REGISTERS = gl.constexpr(224)  # of a multiplying thread, which leaves a copying one 56


@gluon.constexpr_function
def _sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _wait_for(control: gl.tensor, cursor: gl.tuple) -> None:
    ring.wait_until_full(control, cursor)
    hopper.fence_async_shared()  # cp.async wrote the tile, and wgmma reads it through another proxy


@gluon.jit
def _pinned(values: gl.tensor) -> gl.tensor:
    """Makes the optimiser compute `values` here, and not where they are next used."""
    return gl.inline_asm_elementwise("", "=f,0", [values], gl.float32, False, 1)


@gluon.jit
def _uniform(value: gl.tensor) -> gl.tensor:
    """Tells ptxas that all lanes agree, so that a loop on `value` can keep its state in the uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def _start_scores(shared: gl.tuple, half: gl.tensor, cursor: gl.tuple, L: gl.constexpr) -> gl.tensor:
    rows = shared[0].index(opaque(half))  # or its descriptors stay in the uniform registers, and other values spill
    unused = gl.full([64, L.keys], 0, gl.float32, _sums_layout(L.keys))
    return hopper.warpgroup_mma(rows, shared[1].index(cursor[0]).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _hide(scores: gl.tensor, work: gl.tuple, holes: gl.tensor, start: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Most steps hide nothing, and skip all of this."""
    _, span, window, blocks = work
    row, key = axes(64, L.keys, _sums_layout(L.keys))
    start = opaque(start)  # or each bound below becomes a counter of the loop, in a register of its own
    if start < window[3]:
        scores = tiles.hide(scores, work, row, key, start, True, L)
    if start + L.keys > window[4]:
        scores = tiles.hide(scores, work, row, key, start, False, L)
    if holes:
        for at in range(start // L.block_size * L.block_size, start + L.keys, L.block_size):
            if not tiles.exists(tiles.block_ids(span, gl.maximum(at, span[1]), L), blocks):
                first = opaque(at - start)
                inside = tiles.before(key, first + L.block_size) & ~tiles.before(key, first)
                scores = gl.where(inside, float("-inf"), scores)
    return scores


@gluon.jit
def _attend(
    half: gl.tensor, scale: gl.tensor, work: gl.tuple, holes: gl.tensor, shared: gl.tuple, cursor: gl.tuple,
    L: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The result for 64 rows, and the cursor after their steps."""
    _, stages, control = shared
    STAGES: gl.constexpr = stages.shape[0]
    OPERAND: gl.constexpr = operand_layout(0, _sums_layout(L.size), stages.dtype)
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, _sums_layout(L.keys))
    SUM_ROWS: gl.constexpr = gl.SliceLayout(1, _sums_layout(L.size))
    begin, last = feed.steps(work[1], L)
    begin, last = _uniform(begin), _uniform(last)
    _wait_for(control, cursor)
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(shared, half, cursor, L),))
    ring.release(control, cursor)
    top, total = gl.full([64], tiles.LOWEST, gl.float32, SCORE_ROWS), gl.zeros([64], gl.float32, SCORE_ROWS)
    fresh, fade, top, total = tiles.soften(_hide(scores, work, holes, begin, L), scale, top, total)
    weights = gl.convert_layout(fresh.to(stages.dtype), OPERAND, assert_trivial=True)
    sums = gl.full([64, L.size], 0, gl.float32, _sums_layout(L.size))
    cursor = ring.advance(cursor, STAGES)
    _wait_for(control, cursor)
    for start in range(begin + L.keys, last + 1, L.keys):
        scoring = _start_scores(shared, half, cursor, L)
        for_values = ring.advance(cursor, STAGES)
        _wait_for(control, for_values)
        summing = hopper.warpgroup_mma(weights, stages.index(for_values[0]), sums, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, (scoring,))
        ring.release(control, cursor)
        fresh, fade, top, total = tiles.soften(_hide(scores, work, holes, start, L), scale, top, total)
        fresh = _pinned(fresh)
        cursor = ring.advance(for_values, STAGES)
        _wait_for(control, cursor)  # its branch also keeps ptxas from waiting for the sums before the softmax
        sums, weights = hopper.warpgroup_mma_wait(0, (summing, weights))
        ring.release(control, for_values)
        sums *= gl.convert_layout(fade, SUM_ROWS, assert_trivial=True)[:, None]
        weights = gl.convert_layout(fresh.to(stages.dtype), OPERAND, assert_trivial=True)
    summing = hopper.warpgroup_mma(weights, stages.index(cursor[0]), sums, is_async=True)
    sums, weights = hopper.warpgroup_mma_wait(0, (summing, weights))
    ring.release(control, cursor)
    return tiles.normalise(sums, gl.convert_layout(total, SUM_ROWS, assert_trivial=True)), ring.advance(cursor, STAGES)


@gluon.jit
def _multiply(
    out: gl.tensor, scale: gl.tensor, blocks: gl.tensor, tables: gl.tensor, left: gl.tensor, ahead: gl.tensor,
    shared: gl.tuple, HALF: gl.constexpr, L: gl.constexpr,
) -> None:  # fmt: skip
    halves, zero = shared[0], gl.to_tensor(0)
    cursor, query_cursor = (zero, zero), (zero, zero)
    whole = feed.next_tile(shared, query_cursor)
    while _uniform(whole[3]) > 0:
        tile, half = (whole[0], whole[1], whole[2] + 64 * HALF, whole[3] - 64 * HALF), 2 * query_cursor[0] + HALF
        span, window, holes = feed.keys_of_tile(shared, query_cursor, tables, left, ahead)
        result, cursor = _attend(half, scale, (tile, span, window, blocks), holes, shared, cursor, L)

        rows = halves.index(half)
        rows.store(result.to(rows.dtype))  # through the queries' buffer, so that a lane stores 16 bytes at once
        barrier()
        row, column = axes(64, L.size, token_copy_layout(rows.dtype))
        row = opaque(row)
        place = tiles.row_offsets(tile, row, L.kv_heads * L.group, L)
        gl.store(out + place * L.size + column, rows.load(token_copy_layout(rows.dtype)), row < tile[3])
        ring.release(feed.query_ring(shared), query_cursor)
        query_cursor = ring.advance(query_cursor, halves.shape[0] // 2)
        whole = feed.next_tile(shared, query_cursor)
    end_role()


@gluon.jit
def wgmma_attend(
    query: gl.tensor, keys: gl.tensor, values: gl.tensor, tables: gl.tensor, lengths: gl.tensor, offsets: gl.tensor,
    out: gl.tensor, tokens: gl.tensor, sequences: gl.tensor, blocks: gl.tensor, query_stride: gl.tensor,
    table_stride: gl.tensor, capacity: gl.tensor, left: gl.tensor, ahead: gl.tensor, scale: gl.tensor,
    items: gl.tensor, taken: gl.tensor, L: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """`taken` is a counter, which must start at 0 if there are more than two items a program."""
    dtype: gl.constexpr = query.dtype.element_ty
    QUERY_STAGES: gl.constexpr = 1 if L.size == 256 else 2
    shared = (
        gl.allocate_shared_memory(dtype, [2 * QUERY_STAGES, 64, L.size], token_shared_layout(dtype)),
        gl.allocate_shared_memory(dtype, [STAGES, L.keys, L.size], token_shared_layout(dtype)),
        ring.create(STAGES + QUERY_STAGES),
    )
    batch = tables, lengths, tokens, sequences, table_stride, capacity, left, ahead
    chain.wait(True, LAST=True)
    gl.warp_specialize(
        [
            (feed.feed, ((query, query_stride, keys, values), blocks, items, taken, offsets, batch, shared, L)),
            (_multiply, (out, scale, blocks, tables, left, ahead, shared, 0, L)),
            (_multiply, (out, scale, blocks, tables, left, ahead, shared, 1, L)),
        ],
        [4, 4],
        [_REGISTERS, _REGISTERS],
    )
