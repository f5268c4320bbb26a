"""Many rows a sequence, on Hopper: a program takes 128 rows through all of their keys.

Four warps follow the block table and copy tiles of keys and values into a ring of shared memory, with zeros for the
slots that the tile must not read. Two warpgroups take 64 rows each. A step's softmax runs while the tensor cores add
the step before it to the sums, so the ring holds the tiles in the order K0, K1, V0, K2, V1 and so on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibblemoe.kernels.gpu import chain, ring
from nibblemoe.kernels.gpu.attention import tiles
from nibblemoe.kernels.gpu.sort import barrier
from nibblemoe.kernels.gpu.staging import axes, copy_async, operand_layout, token_copy_layout, token_shared_layout
from nibblemoe.kernels.gpu.wgmma import _exit

_REGISTERS = gl.constexpr(216)  # of a multiplying thread, which leaves a copying one 72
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
def _copy_tile(
    cache: gl.tensor, block: gl.tensor, start: gl.tensor, shared: gl.tuple, cursor: gl.tuple, L: gl.constexpr
) -> gl.tuple:
    blocks, stages, control = shared
    key, column = axes(L.keys, L.size, token_copy_layout(stages.dtype))
    source = cache + tiles.slot_offsets(block, start + key, L) + column
    ring.wait_until_free(control, cursor)
    copy_async(stages.index(cursor[0]), source, tiles.exists(block, blocks))
    ring.fill(control, cursor)
    return ring.advance(cursor, stages.shape[0])


@gluon.jit
def _copy(keys: gl.tensor, values: gl.tensor, span: gl.tuple, shared: gl.tuple, L: gl.constexpr) -> None:
    key = axes(L.keys, L.size, token_copy_layout(keys.dtype.element_ty))[0]
    begin, last = _steps(span, L)
    block = tiles.block_ids(span, begin + key, L)
    cursor = _copy_tile(keys, block, begin, shared, (gl.to_tensor(0), gl.to_tensor(0)), L)
    for step in range(begin // L.keys, last // L.keys):
        start = step * L.keys
        following = tiles.block_ids(span, start + L.keys + key, L)
        cursor = _copy_tile(keys, following, start + L.keys, shared, cursor, L)
        cursor = _copy_tile(values, block, start, shared, cursor, L)
        block = following
    _copy_tile(values, block, last // L.keys * L.keys, shared, cursor, L)
    async_copy.commit_group()
    async_copy.wait_group(0)
    _exit()


@gluon.jit
def _has_holes(span: gl.tuple, blocks: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Whether the span has a block that is outside the cache. If not, no step needs to look at the table."""
    table, begin, end = span
    entry, entries = gl.arange(0, 128, _EVERY_WARP), (end + L.block_size - 1) // L.block_size
    holes = gl.zeros([128], gl.int32, _EVERY_WARP)
    for first in range(begin // L.block_size, entries, 128):
        block = gl.load(table + first + entry, first + entry < entries, 0)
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
def _start_scores(rows: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, L: gl.constexpr) -> gl.tensor:
    unused = gl.full([64, L.keys], 0, gl.float32, _sums_layout(L.keys))
    return hopper.warpgroup_mma(rows, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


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
def _multiply(
    query: gl.tensor, out: gl.tensor, query_stride: gl.tensor, scale: gl.tensor, work: gl.tuple,
    halves: gl.shared_memory_descriptor, stages: gl.shared_memory_descriptor, control: gl.tensor,
    HALF: gl.constexpr, L: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = stages.dtype
    STAGES: gl.constexpr = stages.shape[0]
    OPERAND: gl.constexpr = operand_layout(0, _sums_layout(L.size), dtype)
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, _sums_layout(L.keys))
    SUM_ROWS: gl.constexpr = gl.SliceLayout(1, _sums_layout(L.size))
    whole, span, window, blocks = work
    tile = whole[0], whole[1], whole[2] + 64 * HALF, whole[3] - 64 * HALF
    work = tile, span, window, blocks
    rows = halves.index(HALF)
    row, column = axes(64, L.size, token_copy_layout(dtype))
    loaded = gl.load(query + tiles.row_offsets(tile, row, query_stride, L) * L.size + column, row < tile[3], 0.0)
    holes = _has_holes(span, blocks, L)
    rows.store(loaded)
    hopper.fence_async_shared()
    barrier()

    begin, last = _steps(span, L)
    cursor = gl.to_tensor(0), gl.to_tensor(0)
    _wait_for(control, cursor)
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(rows, stages.index(0), L),))
    ring.release(control, cursor)
    top, total = gl.full([64], tiles.LOWEST, gl.float32, SCORE_ROWS), gl.zeros([64], gl.float32, SCORE_ROWS)
    fresh, fade, top, total = tiles.soften(_hide(scores, work, holes, begin, L), scale, top, total)
    weights = gl.convert_layout(fresh.to(dtype), OPERAND, assert_trivial=True)
    sums = gl.full([64, L.size], 0, gl.float32, _sums_layout(L.size))
    cursor = ring.advance(cursor, STAGES)
    _wait_for(control, cursor)
    for start in range(begin + L.keys, last + 1, L.keys):
        scoring = _start_scores(rows, stages.index(cursor[0]), L)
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
        weights = gl.convert_layout(fresh.to(dtype), OPERAND, assert_trivial=True)
    summing = hopper.warpgroup_mma(weights, stages.index(cursor[0]), sums, is_async=True)
    sums, weights = hopper.warpgroup_mma_wait(0, (summing, weights))

    # Through the queries' buffer, so that a lane stores 16 bytes at once.
    rows.store(tiles.normalise(sums, gl.convert_layout(total, SUM_ROWS, assert_trivial=True)).to(dtype))
    barrier()
    place = tiles.row_offsets(tile, row, L.kv_heads * L.group, L)
    gl.store(out + place * L.size + column, rows.load(token_copy_layout(dtype)), row < tile[3])
    _exit()


@gluon.jit
def wgmma_attend(
    query: gl.tensor, keys: gl.tensor, values: gl.tensor, tables: gl.tensor, lengths: gl.tensor, offsets: gl.tensor,
    out: gl.tensor, tokens: gl.tensor, sequences: gl.tensor, blocks: gl.tensor, query_stride: gl.tensor,
    table_stride: gl.tensor, capacity: gl.tensor, left: gl.tensor, right: gl.tensor, scale: gl.tensor,
    L: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = query.dtype.element_ty
    halves = gl.allocate_shared_memory(dtype, [2, 64, L.size], token_shared_layout(dtype))
    stages = gl.allocate_shared_memory(dtype, [STAGES, L.keys, L.size], token_shared_layout(dtype))
    control = ring.create(STAGES)
    chain.wait(True, LAST=True)
    tile, span, window = tiles.find(tables, lengths, offsets, tokens, sequences, table_stride, capacity, left, right, L)
    if tile[3] > 0:
        head, work = tile[0].to(gl.int64) * L.head_stride, (tile, span, window, blocks)
        gl.warp_specialize(
            [
                (_copy, (keys + head, values + head, span, (blocks, stages, control), L)),
                (_multiply, (query, out, query_stride, scale, work, halves, stages, control, 0, L)),
                (_multiply, (query, out, query_stride, scale, work, halves, stages, control, 1, L)),
            ],
            [4, 4],
            [_REGISTERS, _REGISTERS],
        )
