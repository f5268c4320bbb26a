"""out = rms_norm(x + residual) and total = x + residual, where the residual is optional and outputs may be inputs."""

from typing import Any

import torch
import triton
import triton.language as tl

from nibblemoe.kernels.gpu.runtime import pdl
from nibblemoe.kernels.gpu.runtime.launch import Launch
from nibblemoe.kernels.gpu.runtime.strides import alignment, power_of_two, row_strides, run_on_rows
from nibblemoe.kernels.tuning.device import Gpu

FEWEST_VALUES, MOST_VALUES = 1024, 16384  # that a program holds
VALUES_PER_WARP = 512


@triton.jit
def _load_sum(x: tl.tensor, residual: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    values = tl.load(x + column, live, 0.0)
    if residual is not None:
        values = (values.to(tl.float32) + tl.load(residual + column, live, 0.0).to(tl.float32)).to(values.dtype)
    return values.to(tl.float32)


@triton.jit
def rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, out: tl.tensor, total: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, x_stride: tl.tensor, residual_stride: tl.tensor, out_stride: tl.tensor, total_stride: tl.tensor,
    H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first BLOCK values stay in registers. Any others are read twice."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x += row * x_stride * UNIT
    out += row * out_stride * UNIT
    if residual is not None:
        residual += row * residual_stride * UNIT
        total += row * total_stride * UNIT
    live = (row < rows) & (column < H)
    pdl.wait(PDL)
    gains = tl.load(weight + column.broadcast_to(ROWS, BLOCK), live)
    values = _load_sum(x, residual, column, live)
    if residual is not None:
        tl.store(total + column, values, live)
    squares = tl.sum(values * values, 1, keep_dims=True)
    for first in range(BLOCK, H, BLOCK):
        more = _load_sum(x, residual, first + column, (row < rows) & (first + column < H))
        squares += tl.sum(more * more, 1, keep_dims=True)
    factor = tl.rsqrt(squares * (1.0 / H) + eps)
    tl.store(out + column, values * factor * gains.to(tl.float32), live)
    for first in range(BLOCK, H, BLOCK):
        later = first + column
        live = (row < rows) & (later < H)
        more = _load_sum(x, residual, later, live)
        if residual is not None:
            tl.store(total + later, more, live)
        tl.store(out + later, more * factor * tl.load(weight + later, later < H).to(tl.float32), live)


def schedule(
    gpu: Gpu, x: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor, total: torch.Tensor | None,
    weight: torch.Tensor, eps: float,
) -> list[Launch]:  # fmt: skip
    """The tile depends on H alone, so a row's result does not depend on the batch."""
    rows, hidden = x.shape
    block = min(power_of_two(hidden), MOST_VALUES)
    together = max(FEWEST_VALUES // block, 1)
    warps = min(together * block // VALUES_PER_WARP, 16)
    unit, unaligned = alignment(x=x, residual=residual, out=out, total=total, weight=weight)
    arguments = x, residual, out, total, weight, eps, rows, *row_strides(unit, x, residual, out, total)
    constants = hidden, together, block, unit
    return [Launch(rms_norm_kernel, (-(-rows // together), 1, 1), warps, arguments, constants, unaligned, last=True)]


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    run_on_rows(schedule, (x, None), (out, None), weight.contiguous(), eps)


def fused_add_rms_norm(x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor, eps: float, *out: Any) -> None:
    run_on_rows(schedule, (x, residual), out or (x, residual), gain.contiguous(), eps)
