"""Many rows a sequence, on Hopper: one persistent program a multiprocessor takes tiles of 128 rows through their keys.

Four warps follow the block table and copy keys and values into a ring of shared memory, with zeros for the slots that
the tile must not read. They run ahead into the next tile, whose queries have a second ring. Two warpgroups take 64 rows
each. A step's softmax runs while the tensor cores add the step before it to the sums, so the first ring is filled in
the order K0, K1, V0, K2, V1 and so on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibblemoe.kernels.gpu import chain, ring
from nibblemoe.kernels.gpu.attention import tiles
from nibblemoe.kernels.gpu.sort import barrier
from nibblemoe.kernels.gpu.staging import (
    axes,
    copy_async,
    opaque,
    operand_layout,
    token_copy_layout,
    token_shared_layout,
)
from nibblemoe.kernels.gpu.wgmma import _exit

_EVERY_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))


@gluon.constexpr_function
def _sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _steps(span: gl.tuple, L: gl.constexpr) -> gl.tuple:
    """The first step's first key, and the last step's. An empty span has one step, in which no key is seen."""
    begin = span[1] // L.keys * L.keys
    return begin, gl.maximum(span[2] - 1, begin) // L.keys * L.keys


@gluon.jit
def _find(turn: gl.tensor, share: gl.tuple, offsets: gl.tensor, batch: gl.tuple, L: gl.constexpr) -> gl.tuple:
    """Programs take items back and forth, to even out a list from long to short. Each role finds them for itself."""
    items, programs = opaque(share[0]), opaque(share[1])  # or what follows from them is computed early, and spilled
    item = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    tile, span, window = tiles.find(gl.minimum(item, items - 1), items, offsets, batch, L)
    return (tile[0], tile[1], tile[2], gl.where(item < items, tile[3], 0)), span, window


@gluon.jit
def _query_ring(shared: gl.tuple) -> gl.tensor:
    return shared[2] + 32 * shared[1].shape[0]


@gluon.jit
def _copy_step(
    cache: gl.tensor, span: gl.tuple, blocks: gl.tensor, start: gl.tensor, shared: gl.tuple, cursor: gl.tuple,
    L: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    _, stages, control = shared
    key, column = axes(L.keys, L.size, token_copy_layout(stages.dtype))
    block = tiles.block_ids(span, start + key, L)
    source = cache + tiles.slot_offsets(block, start + key, L) + column
    ring.wait_until_free(control, cursor)
    copy_async(stages.index(cursor[0]), source, tiles.exists(block, blocks))
    ring.fill(control, cursor)
    return ring.advance(cursor, stages.shape[0])


@gluon.jit
def _copy_queries(
    query: gl.tensor, stride: gl.tensor, tile: gl.tuple, shared: gl.tuple, cursor: gl.tuple, L: gl.constexpr
) -> gl.tuple:
    halves = shared[0]
    row, column = axes(64, L.size, token_copy_layout(halves.dtype))
    ring.wait_until_free(_query_ring(shared), cursor)
    for half in gl.static_range(2):
        source = query + tiles.row_offsets(tile, row + 64 * half, stride, L) * L.size + column
        copy_async(halves.index(2 * cursor[0] + half), source, row < tile[3] - 64 * half)
    ring.fill(_query_ring(shared), cursor)
    return ring.advance(cursor, halves.shape[0] // 2)


@gluon.jit
def _copy(
    sources: gl.tuple, blocks: gl.tensor, share: gl.tuple, offsets: gl.tensor, batch: gl.tuple, shared: gl.tuple,
    L: gl.constexpr,
) -> None:  # fmt: skip
    query, query_stride, keys, values = sources
    cursor, query_cursor = (gl.to_tensor(0), gl.to_tensor(0)), (gl.to_tensor(0), gl.to_tensor(0))
    for turn in range(share[2]):
        tile, span, _window = _find(turn, share, offsets, batch, L)
        if tile[3] > 0:
            head = tile[0].to(gl.int64) * L.head_stride
            begin, last = _steps(span, L)
            cursor = _copy_step(keys + head, span, blocks, begin, shared, cursor, L)
            query_cursor = _copy_queries(query, query_stride, tile, shared, query_cursor, L)
            for step in range(begin // L.keys, last // L.keys):
                start = step * L.keys
                cursor = _copy_step(keys + head, span, blocks, start + L.keys, shared, cursor, L)
                cursor = _copy_step(values + head, span, blocks, start, shared, cursor, L)
            cursor = _copy_step(values + head, span, blocks, last, shared, cursor, L)
    async_copy.commit_group()
    async_copy.wait_group(0)
    _exit()


@gluon.jit
def _has_holes(span: gl.tuple, blocks: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Whether the span has a block that is outside the cache. If not, no step needs to look at the table."""
    table, begin, end = span
    entry, entries = opaque(gl.arange(0, 128, _EVERY_WARP)), (end + L.block_size - 1) // L.block_size
    holes = gl.zeros([128], gl.int32, _EVERY_WARP)
    for first in range(begin // L.block_size, entries, 128):
        block = tiles.as_int32(gl.load(table + first + entry, first + entry < entries, 0))
        holes = gl.where(tiles.exists(block, blocks), holes, 1)
    return gl.max(holes, 0) > 0


@gluon.jit
def _wait_for(control: gl.tensor, cursor: gl.tuple) -> None:
    ring.wait_until_full(control, cursor)
    hopper.fence_async_shared()  # cp.async wrote the tile, and wgmma reads it through another proxy


@gluon.jit
def _pinned(values: gl.tensor) -> gl.tensor:
    """Makes the optimiser compute `values` here, and not where they are next used."""
    return gl.inline_asm_elementwise("", "=f,0", [values], gl.float32, False, 1)


@gluon.jit
def _start_scores(shared: gl.tuple, half: gl.tensor, cursor: gl.tuple, L: gl.constexpr) -> gl.tensor:
    rows = shared[0].index(opaque(half))  # or its descriptors stay in the uniform registers, and other values spill
    unused = gl.full([64, L.keys], 0, gl.float32, _sums_layout(L.keys))
    return hopper.warpgroup_mma(rows, shared[1].index(cursor[0]).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _hide(scores: gl.tensor, work: gl.tuple, holes: gl.tensor, start: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Most steps hide nothing, and skip all of this."""
    tile, span, window, blocks = work
    if (start < window[3]) | (start + L.keys > window[4]) | holes:
        row = gl.arange(0, 64, gl.SliceLayout(1, _sums_layout(L.keys)))
        key = gl.arange(0, L.keys, gl.SliceLayout(0, _sums_layout(L.keys)))
        scores = tiles.hide(scores, tile, span, window, row, key, start, L)
        if holes:
            for at in range(start // L.block_size * L.block_size, start + L.keys, L.block_size):
                if not tiles.exists(tiles.block_ids(span, gl.maximum(at, span[1]), L), blocks):
                    inside = (key >= at - start) & (key < at - start + L.block_size)
                    scores = gl.where(inside[None, :], float("-inf"), scores)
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
    begin, last = _steps(work[1], L)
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
    out: gl.tensor, scale: gl.tensor, blocks: gl.tensor, share: gl.tuple, offsets: gl.tensor, batch: gl.tuple,
    shared: gl.tuple, HALF: gl.constexpr, L: gl.constexpr,
) -> None:  # fmt: skip
    halves = shared[0]
    cursor, query_cursor = (gl.to_tensor(0), gl.to_tensor(0)), (gl.to_tensor(0), gl.to_tensor(0))
    for turn in range(share[2]):
        whole, span, window = _find(turn, share, offsets, batch, L)
        if whole[3] > 0:
            tile = whole[0], whole[1], whole[2] + 64 * HALF, whole[3] - 64 * HALF
            holes, half = _has_holes(span, blocks, L), 2 * query_cursor[0] + HALF
            ring.wait_until_full(_query_ring(shared), query_cursor)
            result, cursor = _attend(half, scale, (tile, span, window, blocks), holes, shared, cursor, L)

            rows = halves.index(half)
            rows.store(result.to(rows.dtype))  # through the queries' buffer, so that a lane stores 16 bytes at once
            barrier()
            row, column = axes(64, L.size, token_copy_layout(rows.dtype))
            place = tiles.row_offsets(tile, row, L.kv_heads * L.group, L)
            gl.store(out + place * L.size + column, rows.load(token_copy_layout(rows.dtype)), row < tile[3])
            ring.release(_query_ring(shared), query_cursor)
            query_cursor = ring.advance(query_cursor, halves.shape[0] // 2)
    _exit()


@gluon.jit
def wgmma_attend(
    query: gl.tensor, keys: gl.tensor, values: gl.tensor, tables: gl.tensor, lengths: gl.tensor, offsets: gl.tensor,
    out: gl.tensor, tokens: gl.tensor, sequences: gl.tensor, blocks: gl.tensor, query_stride: gl.tensor,
    table_stride: gl.tensor, capacity: gl.tensor, left: gl.tensor, ahead: gl.tensor, scale: gl.tensor,
    items: gl.tensor, programs: gl.tensor, turns: gl.tensor, L: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = query.dtype.element_ty
    QUERY_STAGES: gl.constexpr = 1 if L.size == 256 else 2
    REGISTERS: gl.constexpr = 224 if L.size == 256 else 216  # of a multiplying thread; a copying one has 56 or 72
    shared = (
        gl.allocate_shared_memory(dtype, [2 * QUERY_STAGES, 64, L.size], token_shared_layout(dtype)),
        gl.allocate_shared_memory(dtype, [STAGES, L.keys, L.size], token_shared_layout(dtype)),
        ring.create(STAGES + QUERY_STAGES),
    )
    batch = tables, lengths, tokens, sequences, table_stride, capacity, left, ahead
    share = items, programs, turns
    chain.wait(True, LAST=True)
    gl.warp_specialize(
        [
            (_copy, ((query, query_stride, keys, values), blocks, share, offsets, batch, shared, L)),
            (_multiply, (out, scale, blocks, share, offsets, batch, shared, 0, L)),
            (_multiply, (out, scale, blocks, share, offsets, batch, shared, 1, L)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
