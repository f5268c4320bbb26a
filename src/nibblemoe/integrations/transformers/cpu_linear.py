"""Faster decoding steps for the unquantised linear layers of a model on the CPU."""

import torch
from torch import nn
from torch.nn import functional

from nibblemoe.ops.row import fits, row_linear


class CpuLinear(nn.Linear):
    """An `nn.Linear` that multiplies a single bfloat16 token with the CPU kernel, and is otherwise unchanged."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        operands = input, self.weight, self.bias
        return row_linear(*operands) if _for_kernel(*operands) else functional.linear(*operands)


def _for_kernel(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """The compiler, autocast, autograd and tensor subclasses each have their own way with a linear layer."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or type(weight) is not nn.Parameter:
        return False
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias)):
        return False
    return fits(x, weight, bias) and x.numel() % 16 == 0  # other rows would be copied, to be filled up


def use_cpu_kernel(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.bfloat16:
            module.__class__ = CpuLinear
