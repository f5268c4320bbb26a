"""`ix_full_bridge`: the activation, the norms and a dense layer."""

import torch
from torch.nn import functional

from nibblemoe.compat.errors import naming
from nibblemoe.ops import norm, swiglu
from nibblemoe.ops.checks import FLOATS, check_devices, check_dtype, check_shape, check_tensors

__all__ = ["fused_add_rms_norm", "linear", "rms_norm", "silu_and_mul"]


@naming(x="input")
def silu_and_mul(input: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """silu(first half) * second half."""
    return swiglu.silu_and_mul(input, out=out)


@naming(x="input")
def rms_norm(out: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """The output comes first, unlike in `ixformer.functions`."""
    return norm.rms_norm(input, weight, eps, out=out)


@naming(x="input")
def fused_add_rms_norm(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """`residual` becomes the sum, and `input` its norm."""
    return norm.fused_add_rms_norm(input, residual, weight, eps, inplace=True)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """PyTorch's own: [..., K] by [N, K]."""
    parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    check_tensors(input=input, **parameters)
    check_devices(input=input, **parameters)
    check_dtype("input", input, FLOATS)
    check_shape("weight", weight, "N", "K")
    check_shape("input", input, *input.shape[:-1], weight.shape[1])
    if bias is not None:
        check_shape("bias", bias, weight.shape[0])
    for name, value in parameters.items():
        check_dtype(name, value, [input.dtype])
    return functional.linear(input, weight, bias)
