"""out[r, i] = silu(x[r, i]) * x[r, I + i], with the fused layer's activation."""

import torch
import triton
import triton.language as tl

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.gpu.elementwise.activation import gated
from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import alignment, row_strides, run_on_rows
from nibblemoe.kernels.tuning.device import Gpu

BLOCK, WARPS = 1024, 4


@triton.jit
def silu_and_mul_kernel(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor,
    I: tl.constexpr, A: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program's outputs run on from one row into the next, so no width leaves lanes idle."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // I, index % I
    x += row * x_stride * UNIT + column
    pdl.wait(PDL)
    gate = tl.load(x, row < rows).to(tl.float32)
    up = tl.load(x + I, row < rows).to(tl.float32)
    tl.store(out + row * out_stride * UNIT + column, gated(gate, up, A), row < rows)


def schedule(gpu: Gpu, x: torch.Tensor, out: torch.Tensor, limit: float | None) -> list[Launch]:
    unit, unaligned = alignment(x=x, out=out)
    arguments = x, out, len(x), *row_strides(unit, x, out)
    grid, constants = (-(-out.numel() // BLOCK), 1, 1), (out.shape[1], Curve("sigmoid", limit=limit), BLOCK, unit)
    return [Launch(silu_and_mul_kernel, grid, WARPS, arguments, constants, unaligned, last=True)]


def silu_and_mul(x: torch.Tensor, limit: float | None, out: torch.Tensor) -> None:
    run_on_rows(schedule, (x,), (out,), limit)
