"""Checks of the tensors that an op writes for its caller."""

import torch

from nibblemoe.ops.checks import check_dtype, check_shape


def check_writable(**arguments: torch.Tensor | None) -> None:
    for name, value in arguments.items():
        if value is None or value.is_contiguous():
            continue
        if any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride(), strict=True)):
            raise ValueError(f"{name} is written, so it must not be an expanded view, got strides {value.stride()}")


def check_like(name: str, value: torch.Tensor, x: torch.Tensor, width: int) -> None:
    """With the dtype, the device and the leading sizes of x."""
    check_shape(name, value, *x.shape[:-1], width)
    check_dtype(name, value, (x.dtype,))
    if value.device != x.device:
        raise ValueError(f"{name} must be on {x.device} like x, got {value.device}")
