"""A stable sort of pairs by expert, without atomics, and the list of token tiles that the products work through.

    sources[place]   the token of the pair at this place in sorted order
    places[pair]     the inverse; -1 for a pair whose id is outside [0, E)
    tiles[index]     first place << 32 | expert << 16 | pairs; zero after the last tile

Each program sorts one chunk of pairs. With several chunks, a launch before it counts each chunk's experts. Further
programs of the sorting launch copy x into the column order that the large-batch kernels read.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nibblemoe.kernels.gpu import chain

WARPS = 8
COPY_COLUMNS = 1024
COPY_TOKENS = 8


@dataclass(frozen=True)
class Tiling:
    """An expert's pairs go to the fewest tiles of at most `width`, shared out as evenly as steps of `unit` allow."""

    width: int
    unit: int

    @property
    def sizes(self) -> int:
        return 1 << (self.width // self.unit - 1).bit_length()


@triton.jit
def read_tile(tiles: tl.tensor, index: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """The expert, the first place and the number of pairs, which is 0 after the last tile."""
    entry = tl.load(tiles + index, index < capacity, 0, cache_modifier=".cg")
    low = entry.to(tl.int32)
    return low >> 16, (entry >> 32).to(tl.int32), low & 0xFFFF


@triton.jit
def _load_ids(ids: tl.tensor, chunk: tl.tensor, pairs: tl.tensor, experts: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    pair = chunk * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + pair, pair < pairs, -1)
    valid = (expert >= 0) & (expert < experts)
    return tl.where(valid, expert, 0).to(tl.int32), valid


@triton.jit
def count_pairs(
    ids: tl.tensor, counts: tl.tensor, pairs: tl.tensor, experts: tl.tensor,
    BINS: tl.constexpr, CHUNK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    chain.wait(CHAINED)
    expert, valid = _load_ids(ids, tl.program_id(0), pairs, experts, CHUNK)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), tl.histogram(expert, BINS, mask=valid))


@triton.jit
def _sum_counts(counts: tl.tensor, chunk: tl.tensor, chunks: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """Each expert's pairs in all chunks, and in those before `chunk`."""
    ROWS: tl.constexpr = 4096 // BINS
    total = tl.zeros([ROWS, BINS], tl.int32)
    before = tl.zeros([ROWS, BINS], tl.int32)
    for first in range(0, chunks, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        part = tl.load(counts + row * BINS + tl.arange(0, BINS)[None, :], row < chunks, 0)
        total += part
        before += tl.where(row < chunk, part, 0)
    return tl.sum(total, 0), tl.sum(before, 0)


@triton.jit
def _list_tiles(total: tl.tensor, tiles: tl.tensor, capacity: tl.tensor, TILING: tl.constexpr) -> None:
    """Wide tiles come first, so that programs which take tiles in turn finish together."""
    BINS: tl.constexpr = total.shape[0]
    place = tl.cumsum(total, 0) - total
    count = (total + TILING.width - 1) // TILING.width
    if TILING.sizes == 1:
        narrow_units = tl.full([BINS], 1, tl.int32)
        wide = tl.zeros([BINS], tl.int32)
        narrow_index = tl.cumsum(count, 0) - count
        wide_index = narrow_index
    else:
        units = (total + TILING.unit - 1) // TILING.unit
        narrow_units = units // tl.maximum(count, 1)
        wide = units - narrow_units * count
        size = TILING.sizes - tl.arange(0, TILING.sizes)[:, None]
        is_narrow, is_wide = size == narrow_units[None, :], size == narrow_units[None, :] + 1
        table = tl.where(is_narrow, (count - wide)[None, :], tl.where(is_wide, wide[None, :], 0))
        index = tl.cumsum(table.reshape(TILING.sizes * BINS), 0).reshape(TILING.sizes, BINS) - table
        narrow_index = tl.sum(tl.where(is_narrow, index, 0), 0)
        wide_index = tl.sum(tl.where(is_wide, index, 0), 0)
    for tile in range(tl.max(count, 0)):
        offset = (tile * narrow_units + tl.minimum(tile, wide)) * TILING.unit
        pairs = tl.minimum((narrow_units + (tile < wide).to(tl.int32)) * TILING.unit, total - offset)
        entry = (place + offset).to(tl.int64) << 32 | (tl.arange(0, BINS) << 16 | pairs).to(tl.int64)
        tl.store(tiles + tl.where(tile < wide, wide_index + tile, narrow_index + tile - wide), entry, tile < count)
    for first in range(tl.sum(count, 0), capacity, 256):
        spare = first + tl.arange(0, 256)
        tl.store(tiles + spare, 0, spare < capacity)


@triton.jit
def _copy_columns(
    x: tl.tensor, copy: tl.tensor, piece: tl.tensor, tokens: tl.tensor, x_stride: tl.tensor, hidden: tl.tensor,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Column 16 t + 2 j + b of each 64 goes to position 8 j + 2 t + b, and the padding is zero."""
    width = (hidden + 63) // 64 * 64
    across = (width + COLUMNS - 1) // COLUMNS
    token = (piece // across * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = piece % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + token * x_stride + column, (token < tokens) & (column < hidden), 0.0)
    values = values.reshape(TOKENS, COLUMNS // 64, 4, 8, 2).permute(0, 1, 3, 2, 4).reshape(TOKENS, COLUMNS)
    tl.store(copy + token * width + column, values, (token < tokens) & (column < width))


@triton.jit
def sort_pairs(
    ids: tl.tensor, routing_weights: tl.tensor, counts: tl.tensor, x: tl.tensor,
    sources: tl.tensor, input_weights: tl.tensor, places: tl.tensor, tiles: tl.tensor, x_copy: tl.tensor,
    tokens: tl.tensor, top_k: tl.tensor, experts: tl.tensor, capacity: tl.tensor,
    x_stride_8: tl.tensor, hidden_16: tl.tensor,
    BINS: tl.constexpr, CHUNK: tl.constexpr, TILING: tl.constexpr,
    COPY_TOKENS: tl.constexpr, COPY_COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Program 0 lists the tiles. `counts` is None for one chunk; `input_weights` gets the weights in sorted order."""
    chain.wait(CHAINED)
    pairs = tokens * top_k
    chunks = (pairs + CHUNK - 1) // CHUNK
    chunk = tl.program_id(0) - 1
    if chunk < 0:
        if counts is None:
            expert, valid = _load_ids(ids, 0, pairs, experts, CHUNK)
            total = tl.histogram(expert, BINS, mask=valid)
        else:
            total, _ = _sum_counts(counts, 0, chunks, BINS)
        _list_tiles(total, tiles, capacity, TILING)
    elif chunk < chunks:
        _sort_chunk(
            ids, routing_weights, counts, sources, input_weights, places, chunk, chunks, pairs, top_k, experts,
            BINS, CHUNK,
        )  # fmt: skip
    elif x_copy is not None:
        stride = x_stride_8.to(tl.int64) * 8
        _copy_columns(x, x_copy, chunk - chunks, tokens, stride, hidden_16 * 16, COPY_TOKENS, COPY_COLUMNS)


@triton.jit
def _sort_chunk(
    ids: tl.tensor, routing_weights: tl.tensor, counts: tl.tensor, sources: tl.tensor, input_weights: tl.tensor,
    places: tl.tensor, chunk: tl.tensor, chunks: tl.tensor, pairs: tl.tensor, top_k: tl.tensor, experts: tl.tensor,
    BINS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    expert, valid = _load_ids(ids, chunk, pairs, experts, CHUNK)
    place = tl.arange(0, CHUNK)
    if counts is not None:
        total, before = _sum_counts(counts, chunk, chunks, BINS)
        here = tl.load(counts + chunk * BINS + tl.arange(0, BINS))
        skipped = tl.cumsum(total - here, 0) - (total - here) + before  # earlier places that other chunks fill
    keys = tl.sort(tl.where(valid, expert, BINS) * CHUNK + place)
    expert, pair = keys // CHUNK, chunk * CHUNK + keys % CHUNK
    valid = expert < BINS
    if counts is not None:
        place += tl.gather(skipped, tl.where(valid, expert, 0), 0)
    tl.store(sources + place, pair // top_k, valid)
    tl.store(places + pair, tl.where(valid, place, -1), pair < pairs)
    if input_weights is not None:
        tl.store(input_weights + place, tl.load(routing_weights + pair, valid).to(tl.float32), valid)
