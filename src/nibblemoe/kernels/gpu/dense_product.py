"""The grouped product with 16-bit weights: out[r] = weight[e] @ x[r] for each row r of expert e.

tiles[index] = (expert, first row, rows); rows is 0 after the last tile, and expert -1 asks for zeros
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.gpu import chain
from nibblemoe.kernels.gpu.activation import gated
from nibblemoe.kernels.gpu.offsets import rising


@dataclass(frozen=True)
class Matrices:
    """The compile-time description of a stack of weights. With an activation, each is `n` gate rows, then `n` up."""

    n: int
    k: int
    strides: tuple[int, ...]
    activation: Activation | None

    @property
    def parts(self) -> int:
        return 1 if self.activation is None else 2

    @property
    def index_type(self) -> tl.dtype:
        """Of a place within one expert."""
        return tl.int32 if self.parts * self.n * self.strides[1] + self.k * self.strides[2] < 2**31 else tl.int64


@triton.jit
def _load_bounds(offsets: tl.tensor, index: tl.tensor, experts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Offsets that never fall, with 0 before them and `rows` after them."""
    bounds = tl.load(offsets + index, (index >= 0) & (index <= experts), 0)
    return rising(tl.where(index > experts, rows, bounds), rows)


@triton.jit
def list_tiles(
    offsets: tl.tensor, tiles: tl.tensor, rows: tl.tensor, capacity: tl.tensor,
    BINS: tl.constexpr, HEIGHT: tl.constexpr, ZERO_REST: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for the rows before all experts', one for each expert, and one for the rest and the spare tiles."""
    own, experts, group = tl.program_id(0), tl.num_programs(0) - 2, tl.arange(0, BINS)
    chain.wait(CHAINED)
    starts = _load_bounds(offsets, group - 1, experts, rows)
    sizes = _load_bounds(offsets, group, experts, rows) - starts
    if not ZERO_REST:
        sizes = tl.where((group > 0) & (group <= experts), sizes, 0)
    start, size = tl.sum(tl.where(group == own, starts, 0), 0), tl.sum(tl.where(group == own, sizes, 0), 0)
    before = tl.sum(tl.where(group < own, tl.cdiv(sizes, HEIGHT), 0), 0)
    count = tl.where(own > experts, capacity - before, tl.cdiv(size, HEIGHT))
    for first in range(0, count, 32):
        tile = first + tl.arange(0, 32)
        entry = tiles + 3 * (before + tile)
        tl.store(entry, tl.where(own > experts, -1, own - 1), tile < count)
        tl.store(entry + 1, start + tile * HEIGHT, tile < count)
        tl.store(entry + 2, tl.minimum(tl.maximum(size - tile * HEIGHT, 0), HEIGHT), tile < count)


@triton.jit
def _multiply(
    x: tl.tensor, wanted: tl.tensor, weight: tl.tensor, expert: tl.tensor, W: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The `wanted` rows at x [height, 1] to sums [height, columns], the gate's first."""
    COLUMNS: tl.constexpr = TILE.columns
    PART: tl.constexpr = COLUMNS // W.parts
    SWAP: tl.constexpr = x.shape[0] < 64  # wgmma's A operand has 64 rows, so the weights take that side
    index, depth = tl.arange(0, COLUMNS)[:, None], tl.arange(0, TILE.depth)[None, :]
    column = tl.program_id(1) * PART + index % PART
    inside = column < W.n if W.n % PART else True
    row = (column + index // PART * W.n).to(W.index_type)
    weight += expert.to(tl.int64) * W.strides[0] + (row * W.strides[1] + depth.to(W.index_type) * W.strides[2])
    x += depth
    sums = tl.zeros([COLUMNS, x.shape[0]] if SWAP else [x.shape[0], COLUMNS], tl.float32)
    for first in range(0, tl.where(expert >= 0, W.k, 0), TILE.depth):
        live = depth < W.k - first if W.k % TILE.depth else True
        a = tl.load(x + first, wanted & live, 0.0)
        b = tl.load(weight + tl.cast(first, W.index_type) * W.strides[2], live & inside, 0.0)
        sums = tl.dot(b, a.T, sums) if SWAP else tl.dot(a, b.T, sums)
    return sums.T if SWAP else sums


@triton.jit
def multiply_tiles(
    x: tl.tensor, row_to_pair: tl.tensor, weight: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    top_k: tl.tensor, x_stride: tl.tensor,
    W: tl.constexpr, TILE: tl.constexpr, UNIT: tl.constexpr, CHAINED: tl.constexpr, LAST: tl.constexpr,
) -> None:  # fmt: skip
    """With `row_to_pair`, x holds tokens. The grid is (tile within a band, block of columns, band)."""
    PART: tl.constexpr = TILE.columns // W.parts
    tiles += 3 * (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))
    chain.wait(CHAINED, LAST)
    expert, first, count = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2)
    for choice in tl.static_range(len(TILE.heights)):
        if (count > (TILE.heights[choice - 1] if choice else 0)) & (count <= TILE.heights[choice]):
            index = tl.arange(0, TILE.heights[choice])[:, None]
            row, wanted = (first + index).to(tl.int64), index < count
            source = row if row_to_pair is None else (tl.load(row_to_pair + row, wanted, 0) // top_k).to(tl.int64)
            sums = _multiply(x + source * x_stride * UNIT, wanted, weight, expert, W, TILE)
            if W.activation is not None:
                gate, up = tl.split(sums.reshape(TILE.heights[choice], 2, PART).permute(0, 2, 1))
                sums = gated(gate, up, tl.constexpr(W.activation))
            column = tl.program_id(1) * PART + tl.arange(0, PART)[None, :]
            tl.store(out + row * W.n + column, sums, wanted & (column < W.n))


@triton.jit
def narrow_rows(
    wide: tl.tensor, pair_to_row: tl.tensor, routing_weights: tl.tensor, out: tl.tensor, scaled_weights: tl.tensor,
    I: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Float32 rows to float16, each scaled by a power of two to peak below 16. Its pair's weight undoes the scale."""
    chain.wait(CHAINED)
    row = tl.load(pair_to_row + tl.program_id(0)).to(tl.int64)
    column = tl.arange(0, BLOCK)
    peak = tl.full([BLOCK], 2.0**-64, tl.float32)
    for first in range(0, I, BLOCK):
        peak = tl.maximum(
            peak, tl.abs(tl.load(wide + row * I + first + column, (row >= 0) & (first + column < I), 0.0))
        )
    factor = (tl.max(peak, 0).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 0.125
    for first in range(0, I, BLOCK):
        live = (row >= 0) & (first + column < I)
        tl.store(out + row * I + first + column, tl.load(wide + row * I + first + column, live) / factor, live)
    tl.store(scaled_weights + tl.program_id(0), tl.load(routing_weights + tl.program_id(0)).to(tl.float32) * factor)
