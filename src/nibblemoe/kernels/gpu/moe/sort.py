"""A counting sort of pairs by expert in one launch, and the list of tiles that the GEMMs work through.

    row_to_token[row]   the token of the pair in this row of the sorted order
    pair_to_row[pair]   -1 for a pair whose id is outside [0, E)
    tiles               as `runtime.tile_list` reads them

Program 0 lists the tiles, and the next ones place one chunk of pairs each. Every one of them counts all the ids for
itself, with integer atomics in shared memory, so none waits for another. An expert's pairs within a chunk land in
any order; no result depends on it, since a pair is a column of its own in each GEMM.

The remaining programs copy x into the form that the large-batch kernels read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibblemoe.kernels.gpu.moe.tokens import copy_tokens
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.primitives import barrier

WARPS = 8
FEWEST_BINS = 32 * WARPS  # a tensor with fewer elements than threads would repeat its atomics
CHUNK = gl.constexpr(1024)
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.constexpr_function
def _declare_counters(count: int) -> str:
    """Gluon's own shared memory has no atomics."""
    return f"{{ .shared .align 4 .b32 counters[{count}]; mov.u32 $0, counters; }}"


@gluon.jit
def _set(counters: gl.tensor, values: gl.tensor) -> None:
    asm: gl.constexpr = "st.shared.b32 [$1], $2; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r,r,r", [counters, values], gl.int32, False, 1)


@gluon.jit
def _get(counters: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [counters], gl.int32, False, 1)


@gluon.jit
def _count(base: gl.tensor, expert: gl.tensor, RANK: gl.constexpr) -> gl.tensor:
    """Add 1 to the counter of each expert that is not -1. With RANK, give its value before."""
    add: gl.constexpr = "atom.shared.add.u32 $0, [$1], 1; }" if RANK else "red.shared.add.u32 [$1], 1; }"
    asm: gl.constexpr = "{ .reg .pred p; setp.ge.s32 p, $2, 0; mov.b32 $0, 0; @p " + add
    return gl.inline_asm_elementwise(asm, "=&r,r,r", [base + 4 * expert, expert], gl.int32, False, 1)


@gluon.jit
def _local(expert: gl.tensor, experts: gl.tensor) -> gl.tensor:
    return gl.where((expert >= 0) & (expert < experts), expert, -1).to(gl.int32)


@gluon.jit
def _count_range(base: gl.tensor, ids: gl.tensor, start: gl.tensor, end: gl.tensor, experts: gl.tensor) -> None:
    """The next ids load while these are counted, since the copy of x keeps memory busy."""
    if start < end:
        pair = gl.arange(0, 4 * CHUNK, _SPREAD)
        loaded = gl.load(ids + start + pair, pair < end - start, -1)
        for following in range(start + 4 * CHUNK, end + 4 * CHUNK, 4 * CHUNK):
            expert = _local(loaded, experts)
            loaded = gl.load(ids + following + pair, pair < end - following, -1)
            _count(base, expert, False)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _before(values: gl.tensor) -> gl.tensor:
    return gl.associative_scan(values, 0, _add) - values


@gluon.jit
def _list_tiles(
    total: gl.tensor, sorted_row: gl.tensor, tiles: gl.tensor, capacity: gl.tensor, TILING: gl.constexpr
) -> None:
    """Wide tiles come first, so that programs which take tiles in turn finish together."""
    count = (total + TILING.width - 1) // TILING.width
    if TILING.width == TILING.unit:
        narrow_units, wide = 1, 0
        wide_index, narrow_index = 0, _before(count)
    else:
        units = (total + TILING.unit - 1) // TILING.unit
        narrow_units = gl.maximum(units // gl.maximum(count, 1), 1)
        wide = units - narrow_units * count  # tiles of one unit more
        # One scan serves all widths: a 13-bit field for each, the narrowest lowest. 65,536 pairs of 4096 experts make
        # under 2^13 tiles, and under 2^11 of the widest. Of six widths the first two share, and never have `wide` ones.
        gl.static_assert(TILING.width <= 6 * TILING.unit)
        field = (13 * gl.maximum(narrow_units - (2 if TILING.width > 5 * TILING.unit else 1), 0)).to(gl.int64)
        fields = (count - wide + (wide << 13)).to(gl.int64) << field
        acc = gl.sum(fields, 0)
        index = (_before(fields) + (acc >> 13) + (acc >> 26) + (acc >> 39) + (acc >> 52) >> field).to(gl.int32)
        wide_index, narrow_index = index >> 13 & 0x1FFF, index & 0x1FFF
    expert = gl.arange(0, total.shape[0], total.type.layout)
    for tile in range(gl.max(count, 0)):
        offset = (tile * narrow_units + gl.minimum(tile, wide)) * TILING.unit
        is_wide = gl.zeros_like(total) + tile < wide
        pairs = gl.minimum((narrow_units + is_wide.to(gl.int32)) * TILING.unit, total - offset)
        entry = (sorted_row + offset).to(gl.int64) << 32 | (expert << 16 | pairs).to(gl.int64)
        gl.store(tiles + gl.where(is_wide, wide_index + tile, narrow_index + tile - wide), entry, tile < count)
    for first in range(gl.sum(count, 0), capacity, 256):
        spare = first + gl.arange(0, 256, _SPREAD)
        gl.store(tiles + spare, 0, spare < capacity)


@gluon.jit
def sort_pairs(
    ids: gl.tensor, routing_weights: gl.tensor, x: gl.tensor,
    row_to_token: gl.tensor, input_weights: gl.tensor, pair_to_row: gl.tensor, tiles: gl.tensor, x_copy: gl.tensor,
    tokens: gl.tensor, top_k: gl.tensor, experts: gl.tensor, capacity: gl.tensor,
    x_stride_8: gl.tensor, hidden_16: gl.tensor,
    BINS: gl.constexpr, TILING: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    """If `input_weights` is given, it gets the routing weights in sorted order."""
    pairs = tokens * top_k
    chunks = (pairs + CHUNK - 1) // CHUNK
    base = gl.inline_asm_elementwise(_declare_counters(BINS), "=r", [], gl.int32, False, 1)
    counters = base + 4 * gl.arange(0, BINS, gl.BlockedLayout([BINS // 256], [32], [8], [0]))
    _set(counters, 0)
    pdl.wait(PDL)
    if gl.program_id(0) <= chunks:
        start = gl.maximum(gl.program_id(0) - 1, 0) * CHUNK
        pair = start + gl.arange(0, CHUNK, _SPREAD)
        expert = _local(gl.load(ids + pair, pair < pairs, -1), experts)
        barrier()
        _count_range(base, ids, 0, start, experts)
        barrier()
        rank = _count(base, expert, True)
        barrier()
        _count_range(base, ids, start + CHUNK, pairs, experts)
        barrier()
        total = _get(counters)
        first_row = _before(total)
        if gl.program_id(0) == 0:
            _list_tiles(total, first_row, tiles, capacity, TILING)
        else:
            _set(counters, first_row)
            barrier()
            sorted_row = _get(base + 4 * gl.maximum(expert, 0)) + rank
            gl.store(row_to_token + sorted_row, pair // top_k, expert >= 0)
            gl.store(pair_to_row + pair, gl.where(expert >= 0, sorted_row, -1), pair < pairs)
            if input_weights is not None:
                gl.store(
                    input_weights + sorted_row, gl.load(routing_weights + pair, expert >= 0).to(gl.float32), expert >= 0
                )
    elif x_copy is not None:
        copy_tokens(x, x_copy, gl.program_id(0) - 1 - chunks, tokens, x_stride_8.to(gl.int64) * 8, hidden_16 * 16)
