"""A low-rank update of each expert's matrix, and its gradients, on rows in the experts' order."""

from typing import Any

import torch

from nibblemoe.kernels.spec import LowRank
from nibblemoe.ops.library import define, define_kernel, gpu_kernels
from nibblemoe.reference.dense import grouped_matmul


def as_operands(update: LowRank, rows: torch.Tensor) -> LowRank:
    """PEFT's B has the experts on its last axis. A few rows read it as it lies, and for more a copy pays.

    The GPU's kernels take an expert's matrix in either order. On the CPU that order would change the last bits.
    """
    dtype = rows.dtype if rows.is_cuda else update.a.dtype

    def operand(factor: torch.Tensor) -> torch.Tensor:
        suits = 1 in factor.stride()[1:] if rows.is_cuda else factor.is_contiguous()
        if factor.dtype == dtype and (rows.shape[0] <= factor.shape[0] or suits):
            return factor.to(rows.device)
        return factor.new_empty(factor.shape, dtype=dtype, device=rows.device).copy_(factor)

    return update._replace(a=operand(update.a), b=operand(update.b))


def add_low_rank(out: torch.Tensor | None, rows: torch.Tensor, update: LowRank, offsets: torch.Tensor) -> torch.Tensor:
    """Adds the update's product with `rows` [M, K] to any contiguous `out` [M, N], and gives rows @ a[e].T, [M, r]."""
    return _add_op(rows, update.a, update.b, offsets, float(update.scale), out)


def grouped_outer(
    left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor, scale: float, dtype: torch.dtype
) -> torch.Tensor:
    """out[e] = scale * left[rows of e].T @ right[rows of e]: [M, N] and [M, K] to [E, N, K]."""
    return _outer_op(left, right, offsets, float(scale), dtype)


def _allocate_thin(rows: torch.Tensor, a: torch.Tensor, *rest: Any) -> torch.Tensor:
    return rows.new_empty((rows.shape[0], a.shape[1]))


def _add(
    rows: torch.Tensor, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, scale: float, out: torch.Tensor | None
) -> torch.Tensor:
    if rows.is_cuda:
        if len(thin := _allocate_thin(rows, a)):
            gpu_kernels("lora.grouped").add(rows, a, b, offsets, scale, out, thin)
        return thin
    thin = grouped_matmul(rows.to(a.dtype), a, offsets)
    if out is not None:
        out.add_(grouped_matmul(thin, b, offsets), alpha=scale)
    return thin.to(rows.dtype)


def _allocate_outer(
    left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor, scale: float, dtype: torch.dtype
) -> torch.Tensor:
    return left.new_empty((offsets.shape[0] - 1, left.shape[1], right.shape[1]), dtype=dtype)


def _outer(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor, scale: float, _: Any) -> torch.Tensor:
    parts = (each[: offsets[-1]].split(offsets.diff().tolist()) for each in (left, right))
    return torch.stack([first.T @ second for first, second in zip(*parts, strict=True)]).mul_(scale)


_add_op = define(
    "_add_low_rank(Tensor rows, Tensor a, Tensor b, Tensor offsets, float scale, Tensor(a!)? out) -> Tensor",
    _add,
    _allocate_thin,
)
_outer_op = define_kernel(
    "_grouped_outer(Tensor left, Tensor right, Tensor offsets, float scale, ScalarType dtype) -> Tensor",
    _allocate_outer,
    "lora.grouped.outer",
    _outer,
)
