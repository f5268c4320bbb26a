"""A layer of experts one stage at a time, under autograd: sort, expand, gate and up, activation, down, combine.

The fused kernels keep nothing between their stages. So this is what a backward pass runs again and differentiates,
and what a layer with an adapter runs in their place. Every sum has a fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.spec import LowRank
from nibblemoe.ops.autograd import Gradients
from nibblemoe.ops.frozen import Frozen, working_dtype
from nibblemoe.ops.library import define_kernel
from nibblemoe.ops.lora import add_low_rank, as_operands, grouped_outer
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
    factors = [each for update in updates for each in (update.a, _gate_first(update))]
    return _Project.apply(rows, offsets, frozen, tuple(update.scale for update in updates), *factors)


def _gate_first(update: LowRank) -> torch.Tensor:
    return update.b.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if update.interleaved else update.b


def _picked(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`values.flatten()[index]` in float32, with 0 for an index of -1, whatever the values are."""
    return (
        values.float().flatten().gather(0, index.flatten().clamp(min=0).long()).view(index.shape).where(index >= 0, 0)
    )


class _Project(torch.autograd.Function):
    """`factors` are a and b of each update in turn."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, offsets: torch.Tensor, frozen: Frozen, scales: Sequence[float],
        *factors: torch.Tensor,
    ) -> torch.Tensor:  # fmt: skip
        out, kept = frozen.multiply(rows, offsets), []
        for index, scale in enumerate(scales):
            update = as_operands(LowRank(factors[2 * index], factors[2 * index + 1], scale), rows)
            kept += [update.a, update.b, add_low_rank(out, rows, update, offsets)]
        ctx.frozen, ctx.scales, ctx.kinds = frozen, scales, [(each.dtype, each.device) for each in factors]
        ctx.save_for_backward(offsets, rows if scales else None, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        offsets, rows, *kept = ctx.saved_tensors
        found: list[torch.Tensor | None] = []
        of_rows = ctx.frozen.multiply_transposed(gradient, offsets) if ctx.needs_input_grad[0] else None
        for index, scale in enumerate(ctx.scales):
            a, b, thin = kept[3 * index : 3 * index + 3]
            of_thin = add_low_rank(of_rows, gradient, LowRank(b.mT, a.mT, scale), offsets)
            for left, right in (of_thin, rows), (gradient, thin):
                (dtype, device), wanted = ctx.kinds[len(found)], ctx.needs_input_grad[4 + len(found)]
                found.append(grouped_outer(left, right, offsets, scale, dtype).to(device) if wanted else None)
        return of_rows, None, None, None, *found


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
        return *_spread_op(gradient, *ctx.saved_tensors), None, None


def _allocate_spread(gradient: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor, *order: Any) -> Gradients:
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


def _spread(
    gradient: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor, pair_to_row: torch.Tensor,
    row_to_pair: torch.Tensor,
) -> Gradients:  # fmt: skip
    spread = expand(gradient, row_to_pair, pair_to_row.shape[1])
    return spread * _picked(weights, row_to_pair)[:, None], _picked((spread * rows).sum(1), pair_to_row)


_spread_op = define_kernel(
    "_spread(Tensor gradient, Tensor rows, Tensor weights, Tensor pair_to_row, Tensor row_to_pair) -> (Tensor, Tensor)",
    _allocate_spread,
    "lora.spread.spread",
    _spread,
)
