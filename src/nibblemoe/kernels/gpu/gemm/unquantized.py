"""The grouped GEMM with FP8 or 16-bit weights: out[r] = weight[e] @ x[r] for each row r of expert e.

An expert's rows are cut into tiles, and its tiles into bands. A band's tiles run side by side, on one block of weight
rows after another, so each block comes from memory once a band. Every tile's entry describes its whole band:

    tiles[index] = (expert, first row, rows, first tile); rows is 0 after the last tile, and expert -1 asks for zeros
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.gpu.elementwise.activation import activate, gated
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.primitives import rising


@dataclass(frozen=True)
class Matrices:
    """The compile-time description of a stack of weights. With two parts, each is `n` gate rows, then `n` up."""

    n: int
    k: int
    strides: tuple[int, ...]
    activation: Curve | None
    parts: int
    block: int  # the columns under one scale, if there are scales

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
    offsets: tl.tensor, tiles: tl.tensor, rows: tl.tensor, capacity: tl.tensor, longest_band: tl.tensor,
    BINS: tl.constexpr, BLOCK_M: tl.constexpr, ZERO_REST: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for the rows before all experts', one for each expert, and one for the rest and the spare tiles."""
    own, experts, group = tl.program_id(0), tl.num_programs(0) - 2, tl.arange(0, BINS)
    pdl.wait(PDL)
    starts = _load_bounds(offsets, group - 1, experts, rows)
    sizes = _load_bounds(offsets, group, experts, rows) - starts
    if not ZERO_REST:
        sizes = tl.where((group > 0) & (group <= experts), sizes, 0)
    start, size = tl.sum(tl.where(group == own, starts, 0), 0), tl.sum(tl.where(group == own, sizes, 0), 0)
    before = tl.sum(tl.where(group < own, tl.cdiv(sizes, BLOCK_M), 0), 0)
    count = tl.where(own > experts, capacity - before, tl.cdiv(size, BLOCK_M))
    used = tl.maximum(tl.cdiv(size, BLOCK_M), 1)
    length = tl.cdiv(used, tl.cdiv(used, longest_band))
    for first in range(0, count, 32):
        tile = first + tl.arange(0, 32)
        entry, head = tiles + 4 * (before + tile), tile // length * length
        band_rows = tl.where(tile < used, tl.minimum(size - head * BLOCK_M, length * BLOCK_M), 0)
        tl.store(entry, tl.where(own > experts, -1, own - 1), tile < count)
        tl.store(entry + 1, start + head * BLOCK_M, tile < count)
        tl.store(entry + 2, band_rows, tile < count)
        tl.store(entry + 3, before + head, tile < count)


@triton.jit
def find_work(tiles: tl.tensor, item: tl.tensor, BLOCKS: tl.constexpr, BLOCK_M: tl.constexpr) -> tuple:
    """An item's expert, first row, number of rows and block of columns. A spare item has no rows."""
    entry = tiles + 4 * (item // BLOCKS)
    expert, first, rows, head = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    place, length = item - head * BLOCKS, tl.maximum((rows + BLOCK_M - 1) // BLOCK_M, 1)
    skipped = place % length * BLOCK_M
    return expert, first + skipped, tl.minimum(rows - skipped, BLOCK_M), place // length


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Finite E4M3 bytes as float32, on any GPU. Their bits are those of a float16 that is 256 times smaller."""
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _mainloop(
    x: tl.tensor, wanted: tl.tensor, weight: tl.tensor, scales: tl.tensor, expert: tl.tensor, block: tl.tensor,
    W: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The `wanted` rows at x [block_m, 1] to accumulators [block_m, columns], the gate's first."""
    BLOCK_N: tl.constexpr = TILE.block_n
    PART: tl.constexpr = BLOCK_N // W.parts
    # wgmma's A operand has 64 rows, so the weights take that side. Converted ones would be there in registers, which
    # Triton overwrites too early.
    SWAP: tl.constexpr = x.shape[0] < 64 and weight.dtype.element_ty == x.dtype.element_ty
    index, k = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, TILE.block_k)[None, :]
    column = block * PART + index % PART
    inside = column < W.n if W.n % PART else True
    row = (column + index // PART * W.n).to(W.index_type)
    weight += expert.to(tl.int64) * W.strides[0] + (row * W.strides[1] + k.to(W.index_type) * W.strides[2])
    if scales is not None:
        scales += (expert.to(tl.int64) * (W.parts * W.n) + row) * ((W.k + W.block - 1) // W.block)
    x += k
    acc = tl.zeros([BLOCK_N, x.shape[0]] if SWAP else [x.shape[0], BLOCK_N], tl.float32)
    for first in range(0, tl.where(expert >= 0, W.k, 0), TILE.block_k):
        live = k < W.k - first if W.k % TILE.block_k else True
        a = tl.load(x + first, wanted & live, 0.0)
        b = tl.load(weight + tl.cast(first, W.index_type) * W.strides[2], live & inside, 0)
        if scales is not None:
            if W.block >= W.k or W.block % TILE.block_k == 0:
                b = from_fp8(b) * tl.load(scales + first // W.block, inside, 0.0)
            else:
                b = from_fp8(b) * tl.load(scales + (first + k) // W.block, live & inside, 0.0)
        b = b.to(a.dtype)
        acc = tl.dot(b, a.T, acc) if SWAP else tl.dot(a, b.T, acc)
    return acc.T if SWAP else acc


@triton.jit
def grouped_gemm(
    x: tl.tensor, row_to_pair: tl.tensor, routing_weights: tl.tensor, weight: tl.tensor, scales: tl.tensor,
    bias: tl.tensor, tiles: tl.tensor, out: tl.tensor, top_k: tl.tensor, x_stride: tl.tensor,
    W: tl.constexpr, TILE: tl.constexpr, UNIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `row_to_pair`, x holds tokens, which any `routing_weights` multiply. A program takes a tile's block of N."""
    PART: tl.constexpr = TILE.block_n // W.parts
    pdl.wait(PDL)
    expert, first, count, block = find_work(tiles, tl.program_id(0), (W.n + PART - 1) // PART, TILE.block_ms[-1])
    for choice in tl.static_range(len(TILE.block_ms)):
        if (count > (TILE.block_ms[choice - 1] if choice else 0)) & (count <= TILE.block_ms[choice]):
            index = tl.arange(0, TILE.block_ms[choice])[:, None]
            row, wanted = (first + index).to(tl.int64), index < count
            source = row if row_to_pair is None else (tl.load(row_to_pair + row, wanted, 0) // top_k).to(tl.int64)
            acc = _mainloop(x + source * x_stride * UNIT, wanted, weight, scales, expert, block, W, TILE)
            if routing_weights is not None:
                acc *= tl.load(routing_weights + tl.load(row_to_pair + row, wanted, 0), wanted, 0.0).to(tl.float32)
            if bias is not None:
                place = tl.arange(0, TILE.block_n)[None, :]
                own = block * PART + place % PART
                acc += tl.load(bias + (expert * W.parts + place // PART).to(tl.int64) * W.n + own, own < W.n, 0.0)
            if W.parts == 2:
                gate, up = tl.split(acc.reshape(TILE.block_ms[choice], 2, PART).permute(0, 2, 1))
                acc = gated(gate, up, tl.constexpr(W.activation))
            elif W.activation is not None:
                acc = activate(acc, tl.constexpr(W.activation))
            column = block * PART + tl.arange(0, PART)[None, :]
            tl.store(out + row * W.n + column, acc, wanted & (column < W.n))


@triton.jit
def rescale_to_fp16(
    x: tl.tensor, pair_to_row: tl.tensor, routing_weights: tl.tensor, out: tl.tensor, scaled_weights: tl.tensor,
    I: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Float32 rows to float16, each scaled by a power of two to peak below 16. Its pair's weight undoes the scale."""
    pdl.wait(PDL)
    row = tl.load(pair_to_row + tl.program_id(0)).to(tl.int64)
    column = tl.arange(0, BLOCK)
    peak = tl.full([BLOCK], 2.0**-64, tl.float32)
    for first in range(0, I, BLOCK):
        peak = tl.maximum(peak, tl.abs(tl.load(x + row * I + first + column, (row >= 0) & (first + column < I), 0.0)))
    factor = (tl.max(peak, 0).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 0.125
    for first in range(0, I, BLOCK):
        live = (row >= 0) & (first + column < I)
        tl.store(out + row * I + first + column, tl.load(x + row * I + first + column, live) / factor, live)
    tl.store(scaled_weights + tl.program_id(0), tl.load(routing_weights + tl.program_id(0)).to(tl.float32) * factor)
