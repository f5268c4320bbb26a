"""A low-rank update of each expert's matrix, as two thin grouped products on rows in the experts' order."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from nibblemoe.ops.autograd import Gradients
from nibblemoe.ops.dense import grouped_matmul
from nibblemoe.ops.library import define

_ALIGNED = 8  # `torch._grouped_mm` wants rows of whole 16 bytes


class LowRank(NamedTuple):
    """Expert e's matrix [N, K] gains `scale * b[e] @ a[e]`."""

    a: torch.Tensor  # [E, r, K]
    b: torch.Tensor  # [E, N, r]
    scale: float
    interleaved: bool = False  # b's rows alternate between gate and up, where the layer has the gate's first

    def added_to(self, out: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """`out` [M, N] plus the update's product with `rows` [M, K]."""
        dtype = rows.dtype if rows.is_cuda else self.a.dtype
        a, b = (_operand(factor, rows, dtype) for factor in (self.a, self.b))
        update = _Product.apply(_Product.apply(rows.to(dtype), a, offsets), b, offsets)
        if self.interleaved:
            update = update.unflatten(1, (-1, 2)).mT.flatten(1)
        return torch.add(out, update, alpha=self.scale)


def _operand(factor: torch.Tensor, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """PEFT's B has the experts on its last axis. A few rows read it as it lies, and for more a copy pays."""
    if factor.dtype == dtype and rows.shape[0] <= factor.shape[0]:
        return factor.to(rows.device)
    return factor.to(rows.device, dtype, memory_format=torch.contiguous_format).contiguous()


class _Product(torch.autograd.Function):
    """`grouped_matmul`, on the offsets of `sort_by_expert`."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weight, offsets)
        return grouped_matmul(rows, weight, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        rows, weight, offsets = ctx.saved_tensors
        return (
            grouped_matmul(gradient, weight.mT, offsets) if ctx.needs_input_grad[0] else None,
            _outer_op(gradient, rows, offsets) if ctx.needs_input_grad[1] else None,
            None,
        )


def _allocate_outer(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return left.new_empty((offsets.shape[0] - 1, left.shape[1], right.shape[1]))


def _outer(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """out[e] = left[rows of e].T @ right[rows of e]: [M, N] and [M, K] to [E, N, K]."""
    if not len(left):
        return _allocate_outer(left, right, offsets).zero_()
    first, second = (
        functional.pad(each, (0, spare)) if (spare := -each.shape[1] % _ALIGNED) else each.contiguous()
        for each in (left, right)
    )
    out = torch._grouped_mm(first.T, second, offsets[1:].clone())[:, : left.shape[1], : right.shape[1]]
    return out.where(offsets.diff()[:, None, None] > 0, 0).contiguous()  # not every backend writes an empty sum


_outer_op = define(
    "_grouped_outer(Tensor left, Tensor right, Tensor offsets) -> Tensor", _outer, _allocate_outer, waits=True
)
