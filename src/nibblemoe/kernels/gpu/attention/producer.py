"""The producer warps of the Hopper kernel: they take tiles, follow the block tables, and fill shared memory.

`shared` is the queries' buffers, the stages for keys and values, and the barriers of both pipelines. A slot that the
tile must not read arrives as zeros. A tile's description comes with its queries, so the consumer warps never wait
for global memory; a tile of no rows ends the work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from nibblemoe.kernels.gpu.attention import tiles
from nibblemoe.kernels.gpu.gemm.staging import copy_async, token_copy_layout
from nibblemoe.kernels.gpu.runtime import pipeline
from nibblemoe.kernels.gpu.runtime.primitives import axes, barrier, exit_warp, opaque

_EVERY_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
_WRITE = gl.constexpr("""{
.reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p st.shared.v4.b32 [$1], {$2, $3, $4, $5};
}""")
_READ = gl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")


@gluon.jit
def steps(span: gl.tuple, L: gl.constexpr) -> gl.tuple:
    """The first step's first key, and the last step's. An empty span has one step, in which no key is seen."""
    begin = span[1] // L.block_n * L.block_n
    return begin, gl.maximum(span[2] - 1, begin) // L.block_n * L.block_n


@gluon.jit
def query_pipeline(shared: gl.tuple) -> gl.tensor:
    return shared[2] + 32 * shared[1].shape[0]


@gluon.jit
def _notice(shared: gl.tuple, state: gl.tuple, part: gl.constexpr) -> gl.tensor:
    """Descriptions lie in the half of the barriers' block that the pipelines leave free, in parts of four words."""
    return shared[2] + 512 + 64 * state[0] + 16 * part


@gluon.jit
def _announce(shared: gl.tuple, state: gl.tuple, parts: gl.tuple) -> None:
    pipeline.producer_acquire(query_pipeline(shared), state)
    for part in gl.static_range(len(parts)):
        operands = (_notice(shared, state, part),) + parts[part]
        gl.inline_asm_elementwise(_WRITE, "=&r,r,r,r,r,r", operands, gl.int32, False, 1)
    barrier()


@gluon.jit
def _read(shared: gl.tuple, state: gl.tuple, PART: gl.constexpr) -> gl.tuple:
    at = _notice(shared, state, PART)
    return gl.inline_asm_elementwise(_READ, "=r,=r,=r,=r,r", [at], (gl.int32, gl.int32, gl.int32, gl.int32), False, 1)


@gluon.jit
def next_tile(shared: gl.tuple, state: gl.tuple) -> gl.tuple:
    """For the consumer warps: wait for the queries, and return their tile."""
    pipeline.consumer_wait(query_pipeline(shared), state)
    return _read(shared, state, 0)


@gluon.jit
def keys_of_tile(shared: gl.tuple, state: gl.tuple, tables: gl.tensor, left: gl.tensor, ahead: gl.tensor) -> gl.tuple:
    """Its span and its window, as `tiles.find` gives them, and whether the span has holes."""
    low, high, begin, end = _read(shared, state, 1)
    position, common_begin, common_end, holes = _read(shared, state, 2)
    table = (high.to(gl.int64) << 32 | low.to(gl.uint32).to(gl.int64)).to(tables.dtype)
    return (table, begin, end), (position, left, ahead, common_begin, common_end), holes > 0


@gluon.jit
def _has_holes(span: gl.tuple, blocks: gl.tensor, L: gl.constexpr) -> gl.tensor:
    """Whether the span has a block that is outside the cache. If not, no step needs to look at the table."""
    table, begin, end = span
    entry, entries = opaque(gl.arange(0, 128, _EVERY_WARP)), (end + L.block_size - 1) // L.block_size
    holes = gl.zeros([128], gl.int32, _EVERY_WARP)
    for first in range(begin // L.block_size, entries, 128):
        block = tiles.as_int32(gl.load(table + first + entry, first + entry < entries, 0))
        holes = gl.where(tiles.exists(block, blocks), holes, 1)
    return gl.max(holes, 0)


@gluon.jit
def _copy_step(
    cache: gl.tensor, span: gl.tuple, blocks: gl.tensor, step: gl.tensor, shared: gl.tuple, state: gl.tuple,
    L: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    _, stages, barriers = shared
    key, column = axes(L.block_n, L.head_size, token_copy_layout(stages.dtype))
    key += opaque(step) * L.block_n
    block = tiles.block_ids(span, key, L)
    source = cache + tiles.slot_offsets(block, key, L) + column
    pipeline.producer_acquire(barriers, state)
    copy_async(stages.index(state[0]), source, tiles.exists(block, blocks))
    pipeline.producer_commit(barriers, state)
    return pipeline.advance(state, stages.shape[0])


@gluon.jit
def _copy_queries(
    query: gl.tensor, stride: gl.tensor, tile: gl.tuple, shared: gl.tuple, state: gl.tuple, L: gl.constexpr
) -> gl.tuple:
    halves = shared[0]
    row, column = axes(64, L.head_size, token_copy_layout(halves.dtype))
    row = opaque(row)
    for half in gl.static_range(2):
        source = query + tiles.row_offsets(tile, row + 64 * half, stride, L) * L.head_size + column
        copy_async(halves.index(2 * state[0] + half), source, row < tile[3] - 64 * half)
    pipeline.producer_commit(query_pipeline(shared), state)
    return pipeline.advance(state, halves.shape[0] // 2)


@gluon.jit
def _next_item(item: gl.tensor, items: gl.tensor, taken: gl.tensor) -> gl.tensor:
    """Two rounds are dealt, back and forth. Later items go to whoever asks first, which changes no result."""
    dealt = 2 * opaque(gl.num_programs(0))
    if 2 * item < dealt:
        item = dealt - 1 - item
    elif items > dealt:
        item = dealt + gl.atomic_add(taken, 1, sem="relaxed")
    else:
        item = items
    return item


@gluon.jit
def produce(
    sources: gl.tuple, blocks: gl.tensor, items: gl.tensor, taken: gl.tensor, offsets: gl.tensor, batch: gl.tuple,
    shared: gl.tuple, L: gl.constexpr,
) -> None:  # fmt: skip
    query, query_stride, keys, values = sources
    zero, item = gl.to_tensor(0), gl.program_id(0)
    state, query_state = (zero, zero), (zero, zero)
    while item < items:
        tile, span, window = tiles.find(item, opaque(items), offsets, batch, L)
        if tile[3] > 0:
            head = tile[0].to(gl.int64) * L.head_stride
            begin, last = steps(span, L)
            state = _copy_step(keys + head, span, blocks, begin // L.block_n, shared, state, L)
            holes, entry = _has_holes(span, blocks, L), span[0].to(gl.int64)
            address = entry.to(gl.int32), (entry >> 32).to(gl.int32)
            _announce(shared, query_state, (tile, address + span[1:], (window[0],) + window[3:] + (holes,)))
            query_state = _copy_queries(query, query_stride, tile, shared, query_state, L)
            for step in range(begin // L.block_n, last // L.block_n):
                state = _copy_step(keys + head, span, blocks, step + 1, shared, state, L)
                state = _copy_step(values + head, span, blocks, step, shared, state, L)
            state = _copy_step(values + head, span, blocks, last // L.block_n, shared, state, L)
        item = _next_item(item, items, taken)
    _announce(shared, query_state, ((zero, zero, zero, zero),))
    pipeline.producer_commit(query_pipeline(shared), query_state)
    async_copy.commit_group()
    async_copy.wait_group(0)
    exit_warp()
