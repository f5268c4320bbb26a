"""Block scales to and from the layout of `formats.swizzle`. A program moves 128 rows by 32 columns."""

import torch
import triton
import triton.language as tl

from nibblemoe.formats.swizzle import padded_rows
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous, run
from nibblemoe.kernels.gpu.runtime.primitives import rising
from nibblemoe.kernels.tuning.device import Gpu

_WARPS = 4
_COLUMNS = tl.constexpr(32)


@triton.jit
def swizzled_offset(row: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (row // 128 * ((C + 3) // 4) + column // 4) * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4


@triton.jit
def _move(plain: tl.tensor, rows: tl.tensor, tiles: tl.tensor, C: tl.constexpr, INVERSE: tl.constexpr) -> None:
    """Between up to 128 `rows` and their row of tiles."""
    row, column = tl.arange(0, 128)[:, None], tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    byte = tl.program_id(1) * _COLUMNS * 128 + tl.arange(0, 128 * _COLUMNS)
    in_plain, in_tiles = (row < rows) & (column < C), byte < (C + 3) // 4 * 512
    if INVERSE:
        values = tl.load(tiles + byte, in_tiles).reshape(_COLUMNS // 4, 32, 4, 4).permute(2, 1, 0, 3)
        tl.store(plain + row * C + column, values.reshape(128, _COLUMNS), in_plain)
    else:
        values = tl.load(plain + row * C + column, in_plain, 0).reshape(4, 32, _COLUMNS // 4, 4).permute(2, 1, 0, 3)
        tl.store(tiles + byte, values.reshape(128 * _COLUMNS), in_tiles)


@triton.jit
def swizzle_tiles(
    plain: tl.tensor, swizzled: tl.tensor, rows: tl.tensor, C: tl.constexpr, INVERSE: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl.wait(PDL)
    down, tile = (rows + 127) // 128, tl.program_id(0).to(tl.int64)
    first = tl.program_id(0) % down * 128
    _move(plain + (tile // down * rows + first) * C, rows - first, swizzled + tile * ((C + 3) // 4 * 512), C, INVERSE)


@triton.jit
def assemble_tiles(
    plain: tl.tensor, offsets: tl.tensor, swizzled: tl.tensor, starts: tl.tensor, rows: tl.tensor, experts: tl.tensor,
    C: tl.constexpr, BINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Every program finds its expert for itself. Those past the last expert write zeros."""
    pdl.wait(PDL)
    expert = tl.arange(0, BINS)
    first = rising(tl.load(offsets + expert, expert < experts, 0), rows)
    end = tl.maximum(rising(tl.load(offsets + expert + 1, expert < experts, 0), rows), first)
    tiles = tl.where(expert < experts, (end - first + 127) // 128, 0)
    after, tile = tl.cumsum(tiles, 0), tl.program_id(0)
    if (tile == 0) & (tl.program_id(1) == 0):
        tl.store(starts, 0)
        tl.store(starts + 1 + expert, after * 128, expert < experts)
    own = (after - tiles <= tile) & (tile < after)
    row = tl.sum(tl.where(own, first + (tile - after + tiles) * 128, 0))
    left = tl.sum(tl.where(own, end, 0)) - row
    if tile < (rows + 127 * experts) // 128:
        _move(plain + row.to(tl.int64) * C, left, swizzled + tile.to(tl.int64) * ((C + 3) // 4 * 512), C, False)


def swizzle(plain: torch.Tensor, out: torch.Tensor) -> None:
    run(swizzle_launches, contiguous(plain), out, False)


def unswizzle(swizzled: torch.Tensor, rows: int, columns: int, out: torch.Tensor) -> None:
    run(swizzle_launches, out, contiguous(swizzled), True)


def assemble(plain: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor, starts: torch.Tensor) -> None:
    run(assemble_launches, contiguous(plain), offsets.contiguous(), out, starts)


def swizzle_launches(gpu: Gpu, plain: torch.Tensor, swizzled: torch.Tensor, inverse: bool) -> list[Launch]:
    """Contiguous, aligned bytes [..., R, C] and [..., S], not empty."""
    rows, columns = plain.shape[-2:]
    grid = plain.shape[:-2].numel() * padded_rows(rows) // 128, -(-columns // _COLUMNS.value), 1
    return [Launch(swizzle_tiles, grid, _WARPS, (plain, swizzled, rows), (columns, inverse), last=True)]


def assemble_launches(
    gpu: Gpu, plain: torch.Tensor, offsets: torch.Tensor, swizzled: torch.Tensor, starts: torch.Tensor
) -> list[Launch]:
    (rows, columns), experts = plain.shape, len(offsets) - 1
    grid = max(1, len(swizzled) // 128), max(1, -(-columns // _COLUMNS.value)), 1
    constants = columns, max(128, triton.next_power_of_2(experts))
    arguments = plain, offsets, swizzled, starts, rows, experts
    return [Launch(assemble_tiles, grid, _WARPS, arguments, constants, unaligned=("offsets",), last=True)]
