"""The tensors that an op writes for its caller.

Under `torch.compile` the op that returns new tensors runs, and `store` copies them, which the compiler can often elide.
Inductor would hand a mutating op the wrong part of a buffer: it takes a view's symbolic offset for 0.
"""

import torch

from nibblemoe.ops.autograd import wanting_gradients
from nibblemoe.ops.checks import check_dtype, check_shape


def check_writable(**arguments: torch.Tensor | None) -> None:
    for name, value in arguments.items():
        if value is None or value.is_contiguous():
            continue
        if any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride(), strict=True)):
            raise ValueError(f"{name} is written, so it must not be an expanded view, got strides {value.stride()}")


def store(name: str, out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    check_like(name, out, result, result.shape[-1])
    check_writable(**{name: out})
    if not wanting_gradients([out]):
        return out.copy_(result)
    torch.ops.nibblemoe.overwrite(out, result)
    return out


def check_like(name: str, value: torch.Tensor, x: torch.Tensor, width: int) -> None:
    """With the dtype, the device and the leading sizes of x."""
    check_shape(name, value, *x.shape[:-1], width)
    check_dtype(name, value, (x.dtype,))
    if value.device != x.device:
        raise ValueError(f"{name} must be on {x.device} like x, got {value.device}")
