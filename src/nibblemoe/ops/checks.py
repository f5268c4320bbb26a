"""Argument checks. Each error gives the argument, what was expected and what came."""

from collections.abc import Sequence

import torch

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
INDICES = (torch.int32, torch.int64)


def check_tensors(**arguments: object) -> None:
    """For the function that calls an op, since the dispatcher's own message would not name the argument."""
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_shape(name: str, value: torch.Tensor, *sizes: int | str, dtypes: Sequence[torch.dtype] = ()) -> None:
    """A string stands for any size, and names it in the message."""
    if value.ndim != len(sizes) or any(
        not isinstance(size, str) and size != actual for size, actual in zip(sizes, value.shape, strict=True)
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, sizes))}], got {tuple(value.shape)}")
    if dtypes:
        check_dtype(name, value, dtypes)


def check_dtype(name: str, value: torch.Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if value.dtype not in dtypes:
        *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must be {', '.join(others) + ' or ' if others else ''}{last}, got {value.dtype}")


def as_bytes(name: str, value: torch.Tensor, *dtypes: torch.dtype) -> torch.Tensor:
    """A uint8 tensor, or one of these one-byte dtypes viewed as that. Ops take bytes, which every compiler handles."""
    check_dtype(name, value, (torch.uint8, *dtypes))
    return value if value.dtype == torch.uint8 else value.view(torch.uint8)


def check_activations(name: str, dtype: torch.dtype, on_gpu: bool) -> None:
    if dtype not in (HALVES if on_gpu else FLOATS):
        raise TypeError(f"{name} must be bfloat16 or float16, or float32 on the CPU, got {dtype}")


def check_devices(**arguments: torch.Tensor | None) -> None:
    """All on the device of the first."""
    (first, device), *others = ((name, value.device) for name, value in arguments.items() if value is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} must be on {device} like {first}, got {other}")


def check_beside_weights(device: torch.device, **arguments: torch.Tensor) -> None:
    for name, value in arguments.items():
        if value.device != device:
            raise ValueError(f"{name} is on {value.device} and the layer's weights are on {device}")


def check_layout(stored: torch.Tensor, block_scaled: bool) -> None:
    if (stored.dtype == torch.int32 or block_scaled) != stored.is_cuda:
        raise ValueError(f"the layer's buffers were moved to {stored.device} one by one; move the layer with .to()")
