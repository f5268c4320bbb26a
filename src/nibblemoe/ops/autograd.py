"""Makes a backward pass an error where it would otherwise leave gradients out.

The compiler traces a backward pass whether it will run or not, so the error comes from an op, when that runs.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

_library = torch.library.Library("nibblemoe", "FRAGMENT")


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
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        never = torch.ops.nibblemoe.refuse_backward(gradient, ctx.refused)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


_library.define("overwrite(Tensor(a!) out, Tensor values) -> ()")
_library.impl("overwrite", _overwrite, "CompositeImplicitAutograd")
_library.define("refuse_backward(Tensor gradient, str name) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("refuse_backward", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("nibblemoe::refuse_backward", lambda gradient, _: gradient.new_empty(()), lib=_library)
