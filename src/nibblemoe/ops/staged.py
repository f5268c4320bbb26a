"""A layer of experts one stage at a time, under autograd: sort, expand, gate and up, activation, down, combine.

The fused kernels keep nothing between their stages. So this is what a backward pass runs again and differentiates,
and what a layer with an adapter runs in their place. Every sum has a fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.ops.autograd import Gradients
from nibblemoe.ops.frozen import Frozen, working_dtype
from nibblemoe.ops.lora import LowRank
from nibblemoe.ops.permute import combine, expand, sort_by_expert


class Staged(NamedTuple):
    up: Frozen  # gate rows first
    down: Frozen
    experts: int
    gated: bool
    activation: Activation
    weight_on_input: bool

    def run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Sequence[LowRank] = (),
        down: Sequence[LowRank] = (),
    ) -> torch.Tensor:  # fmt: skip
        """The layer's output, with these updates to its matrices."""
        with torch.autocast(x.device.type, enabled=False):
            pair_to_row, row_to_pair, _, offsets = sort_by_expert(ids, self.experts)
            rows = _Expand.apply(x.to(working_dtype(x.device)), pair_to_row, row_to_pair)
            if self.weight_on_input:
                rows = (rows * _picked(weights, row_to_pair)[:, None]).to(rows.dtype)
                weights = torch.ones_like(weights)
            rows = _project(rows, offsets, self.up, up)
            rows = self.activation.apply(*rows.chunk(2, 1)) if self.gated else self.activation.apply(None, rows)
            rows = _project(rows, offsets, self.down, down)
            return _Combine.apply(rows, weights, pair_to_row, row_to_pair).to(x.dtype)

    def gradients(
        self, gradient: torch.Tensor, wanted: Sequence[bool], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Gradients:
        """For those of the three inputs that are `wanted`, from the gradient of the output."""
        inputs = [each.detach().requires_grad_(wants) for each, wants in zip((x, ids, weights), wanted, strict=False)]
        with torch.enable_grad():
            out = self.run(inputs[0], inputs[1], inputs[2])
        found = iter(torch.autograd.grad(out, [each for each in inputs if each.requires_grad], gradient))
        return tuple(next(found) if each.requires_grad else None for each in inputs)


def _project(rows: torch.Tensor, offsets: torch.Tensor, frozen: Frozen, updates: Sequence[LowRank]) -> torch.Tensor:
    out = _Project.apply(rows, offsets, frozen)
    for update in updates:
        out = update.added_to(out, rows, offsets)
    return out


def _picked(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`values.flatten()[index]` in float32, with 0 for an index of -1, whatever the values are."""
    return (
        values.float().flatten().gather(0, index.flatten().clamp(min=0).long()).view(index.shape).where(index >= 0, 0)
    )


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, offsets: torch.Tensor, frozen: Frozen) -> torch.Tensor:
        ctx.frozen = frozen
        ctx.save_for_backward(offsets)
        return frozen.multiply(rows, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        return ctx.frozen.multiply_transposed(gradient, *ctx.saved_tensors), None, None


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, pair_to_row: torch.Tensor, row_to_pair: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(pair_to_row)
        return expand(x, row_to_pair, pair_to_row.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        (pair_to_row,) = ctx.saved_tensors
        return combine(gradient, pair_to_row, torch.ones_like(pair_to_row, dtype=torch.float32)), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weights: torch.Tensor, pair_to_row: torch.Tensor, row_to_pair: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(rows, weights, pair_to_row, row_to_pair)
        return combine(rows, pair_to_row, weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        rows, weights, pair_to_row, row_to_pair = ctx.saved_tensors
        spread, of_weights = expand(gradient, row_to_pair, pair_to_row.shape[1]), None
        if ctx.needs_input_grad[1]:
            of_weights = _picked((spread * rows).sum(1, dtype=torch.float32), pair_to_row).to(weights.dtype)
        return spread.mul_(_picked(weights, row_to_pair)[:, None]), of_weights, None, None
