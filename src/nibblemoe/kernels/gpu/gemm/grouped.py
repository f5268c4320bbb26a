"""The grouped FP4 GEMM on its own: out[r] = W[e] @ rows[r] + bias[e], for offsets[e] <= r < offsets[e + 1].

It is the layer's GEMM with no activation, between launches that list its tiles, lay out its rows if they are not read
in place, and put its columns in order.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.gemm.common import GemmSpec
from nibblemoe.kernels.gpu.gemm.dispatch import Gemm, Input, gemm_launch, prepare_input
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch, contiguous, launcher
from nibblemoe.kernels.gpu.runtime.primitives import rising
from nibblemoe.kernels.gpu.runtime.strides import power_of_two
from nibblemoe.kernels.layouts.records import padded
from nibblemoe.kernels.spec import Packed, WeightSpec
from nibblemoe.kernels.tuning import fp4 as tuning
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.linear import reads_in_place
from nibblemoe.kernels.tuning.plans import Gemv

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)  # of a program that finishes rows


@triton.jit
def list_tiles(
    offsets: tl.tensor, tiles: tl.tensor, bounds: tl.tensor, skipped: tl.tensor, rows: tl.tensor, capacity: tl.tensor,
    width: tl.tensor, BINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert, and one for the spare tiles. `bounds` gets the range of the rows that have one."""
    own, experts, expert = tl.program_id(0), tl.num_programs(0) - 1, tl.arange(0, BINS)
    pdl.wait(PDL)
    starts = rising(tl.load(offsets + tl.minimum(expert, experts)), skipped + rows)
    ends = tl.maximum(rising(tl.load(offsets + tl.minimum(expert + 1, experts)), skipped + rows), starts)
    starts, ends = tl.maximum(starts - skipped, 0), tl.maximum(ends - skipped, 0)
    start, size = tl.sum(tl.where(expert == own, starts, 0), 0), tl.sum(tl.where(expert == own, ends - starts, 0), 0)
    before = tl.sum(tl.where(expert < own, tl.cdiv(ends - starts, width), 0), 0)
    count = tl.where(own < experts, tl.cdiv(size, width), capacity - before)
    for first in range(0, count, 128):
        tile = first + tl.arange(0, 128)
        entry = (start + tile * width).to(tl.int64) << 32 | (own << 16 | tl.minimum(size - tile * width, width))
        tl.store(tiles + before + tile, tl.where(own < experts, entry, 0), tile < count)
    if own == experts:
        tl.store(bounds, tl.min(starts, 0))
        tl.store(bounds + 1, start)


@triton.jit
def finish_rows(
    staged: tl.tensor, bounds: tl.tensor, out: tl.tensor, rows: tl.tensor, W: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Zeros for the rows of no expert. The others come from `staged`, unless the GEMM wrote them in place."""
    PARTS: tl.constexpr = W.matrices
    WIDTH: tl.constexpr = (W.rows + 63) // 64 * 64 * PARTS
    row = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64)
    pdl.wait(PDL)
    routed = (row >= tl.load(bounds)) & (row < tl.load(bounds + 1))
    index = tl.arange(0, PARTS * _COLUMNS)[None, :]
    column = tl.program_id(1) * _COLUMNS + index % _COLUMNS
    out += (row * PARTS + index // _COLUMNS) * W.rows + column
    if staged is None:
        tl.store(out, 0.0, (row < rows) & (column < W.rows) & ~routed)
    else:
        position = tl.program_id(1) * PARTS * _COLUMNS + index
        values = tl.load(staged + row * WIDTH + position, routed & (position < WIDTH), 0.0)
        values = values.reshape(_ROWS, _COLUMNS // 64, 8, 4, 2, PARTS)  # see `layouts.records`
        if W.feeds_gemm:
            values = values.permute(0, 5, 1, 3, 2, 4).reshape(_ROWS, PARTS * _COLUMNS)
        else:
            values = values.permute(0, 5, 1, 2, 3, 4).reshape(_ROWS, PARTS * _COLUMNS)
        tl.store(out, values, (row < rows) & (column < W.rows))


def schedule(
    gpu: Gpu, rows: torch.Tensor, spec: WeightSpec, packed: Packed, offsets: torch.Tensor, skipped: int,
    out: torch.Tensor,
) -> list[Launch]:  # fmt: skip
    """`rows` are those after the first `skipped`."""
    count, experts = len(rows), len(offsets) - 1
    plan = tuning.grouped(spec.as_layer(experts), count, 1, gpu, rows.dtype == torch.float16)
    plan = Gemv(plan.up, plan.up) if isinstance(plan, Gemv) else plan
    width = spec.matrices * padded(spec.rows)
    natural = reads_in_place(plan, spec.columns)
    gemm = Gemm(GemmSpec(spec.block, spec.full_range, False, None, False, spec.gated, natural), width, spec.columns)
    capacity, bins = min(count, experts + count // plan.tiling.width), max(power_of_two(experts + 1), 128)
    tiles, bounds = offsets.new_empty(capacity, dtype=torch.int64), offsets.new_empty(2, dtype=torch.int32)
    listed = offsets, tiles, bounds, skipped, count, capacity, plan.tiling.width
    launches = [Launch(list_tiles, (experts + 1, 1, 1), 4, listed, (bins,), ("offsets",))]
    if natural:
        given = Input(rows)
    else:
        preparing, given = prepare_input(gemm, rows, packed, plan, rounds=False)
        launches.append(preparing)  # after the list, because a GEMV reads its tile before it waits
    staged = out.new_empty((count, width)) if spec.feeds_gemm or width != spec.rows else None
    grid = -(-count // _ROWS.value), -(-spec.rows // _COLUMNS.value), 1
    return [
        *launches,
        gemm_launch(gpu, gemm, packed, given, tiles, out if staged is None else staged, plan),
        Launch(finish_rows, grid, 4, (staged, bounds, out, count), (spec,), last=True),
    ]


def run_grouped(spec: WeightSpec, rows: torch.Tensor, packed: Packed, offsets: torch.Tensor) -> torch.Tensor:
    count, device = rows.shape[0], launcher(rows.get_device())
    out, rows, offsets = rows.new_empty((count, spec.matrices * spec.rows)), contiguous(rows), offsets.contiguous()
    packed = packed._replace(input_scales=packed.factors)  # which are not read
    step = tuning.tokens_at_once(spec.as_layer(1), spec.matrices) // 8 * 8  # so that every part of `out` is aligned
    for first in range(0, count, step):
        part, target = (rows, out) if count <= step else (rows[first : first + step], out[first : first + step])
        kind = spec, first, part.shape, part.dtype, offsets.shape, offsets.dtype, packed.bias is None
        launches = partial(schedule, device.gpu, part, spec, packed, offsets, first, target)
        device.repeat(kind, (part, offsets, target, *packed[:3]), launches)
    return out
