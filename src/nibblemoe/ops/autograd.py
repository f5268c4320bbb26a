"""Gives an op its backward pass, or makes one an error where it would otherwise leave gradients out.

The compiler traces a backward pass whether it will run or not, so the error comes from an op, when that runs.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

_library = torch.library.Library("nibblemoe", "FRAGMENT")

Gradients = tuple[torch.Tensor | None, ...]


class Backward(NamedTuple):
    """The backward pass of an op whose first arguments are its `inputs`, and whose others are frozen."""

    gradients: Callable[..., Gradients]  # of the inputs, from the output's, which are wanted, and all the arguments
    inputs: int
    linear: bool = False  # the inputs' values do not matter, and are not kept


def differentiable(schema: str, forward: Callable[..., torch.Tensor], backward: Backward) -> Callable[..., Any]:
    """An op of its own, so that inference pays nothing, and the compiler traces it under autograd and not as Python."""
    name = _library.define(f"_differentiable_{schema}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, partial(_Differentiated.apply, backward, forward), "CompositeImplicitAutograd")
    return getattr(torch.ops.nibblemoe, name).default


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, op: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
        # Weights are not saved tensors, which a hook might copy to the host.
        ctx.gradients, ctx.frozen = backward.gradients, arguments[backward.inputs :]
        inputs = (x.clone() if x.is_inference() else x for x in arguments[: backward.inputs])
        ctx.save_for_backward(*(x.new_empty(()).expand(x.shape) if backward.linear else x for x in inputs))
        return op(*arguments).detach()  # or a result that is a view could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError("nibblemoe's layers have no second derivative, so create_graph must be False")
        inputs = ctx.saved_tensors
        found = ctx.gradients(gradient, ctx.needs_input_grad[2 : 2 + len(inputs)], *inputs, *ctx.frozen)
        return None, None, *found, *(None for _ in ctx.frozen)


def refuse_rounded(precision: str, gradient: torch.Tensor, wanted: Sequence[bool], *inputs: torch.Tensor) -> Gradients:
    name = f"precision {precision!r}, which unlike 'w4a16' rounds activations,"
    never = torch.ops.nibblemoe.refuse_backward(gradient, name)
    return tuple(never.to(x.dtype).expand(x.shape) if wants else None for x, wants in zip(inputs, wanted, strict=True))


def wanting_gradients(values: Iterable[Any]) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def forbid_backward(name: str, inputs: Sequence[torch.Tensor], results: Iterable[torch.Tensor | None]) -> None:
    """`name` has computed `results` from `inputs`, out of autograd's sight. Their bits do not change."""
    for result in results:
        if result is None or not result.is_floating_point():
            continue
        if result.requires_grad:
            _refuse_at(name, result)
        else:
            result.sub_(_Zero.apply(name, *inputs))


def _refuse_at(name: str, overwritten: torch.Tensor) -> None:
    """For a tensor that has a history. Autograd refuses to record a write to a leaf, or to a part of a split."""
    base = overwritten._base
    whole = base if base is not None and base.requires_grad else overwritten
    whole.register_hook(lambda gradient: gradient + torch.ops.nibblemoe.refuse_backward(gradient, name))


def _overwrite(out: torch.Tensor, values: torch.Tensor) -> None:
    """`out.copy_(values)`. As an op of its own, this runs under autograd while the compiler traces."""
    try:
        out.copy_(values)
    except RuntimeError:
        _refuse_at("an op in place", out)
        out.data.copy_(values.detach())


def _refuse(gradient: torch.Tensor, name: str) -> torch.Tensor:
    raise RuntimeError(f"{name} is for inference and has no backward pass")


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.refused, ctx.inputs = name, [(each.shape, each.dtype) for each in inputs]
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Gradients:
        never = torch.ops.nibblemoe.refuse_backward(gradient, ctx.refused)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


_library.define("overwrite(Tensor(a!) out, Tensor values) -> ()")
_library.impl("overwrite", _overwrite, "CompositeImplicitAutograd")
_library.define("refuse_backward(Tensor gradient, str name) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("refuse_backward", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("nibblemoe::refuse_backward", lambda gradient, _: gradient.new_empty(()), lib=_library)
