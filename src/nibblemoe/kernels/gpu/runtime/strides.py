"""Strided tensors as kernels take them: rows that are contiguous, any distance apart."""

from collections.abc import Callable
from typing import Any

import torch

from nibblemoe.kernels.gpu.runtime import launch

VECTOR = 8  # elements in a 16-byte access, at most


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def as_rows(tensor: torch.Tensor, kept: int = 1) -> torch.Tensor:
    """All but the last `kept` dimensions as one, and the last contiguous. A copy only if no view can be that."""
    if tensor.ndim != kept + 1:
        tensor = tensor.flatten(0, -kept - 1) if tensor.ndim > kept else tensor[None]
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def alignment(**tensors: torch.Tensor | None) -> tuple[int, tuple[str, ...]]:
    """A divisor of all the tensors' outer strides, and the names for `Launch.unaligned`.

    Kernels take strides in units of the divisor, which is how the compiler learns that it may use wide accesses.
    """
    for tensor in tensors.values():
        if tensor is not None and (tensor.data_ptr() % 16 or any(step % VECTOR for step in tensor.stride()[:-1])):
            return 1, tuple(tensors)
    return VECTOR, ()


def row_strides(unit: int, *tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.stride(0) // unit for tensor in tensors]


def run_on_rows(
    schedule: Callable[..., list[launch.Launch]],
    inputs: tuple[torch.Tensor | None, ...],
    outputs: tuple[torch.Tensor | None, ...],
    *arguments: Any,
    kept: int = 1,
) -> None:
    """`launch.run` on `as_rows` of the inputs and outputs. An output can be an input. A copy is copied back."""
    tensors = (*inputs, *outputs)
    rows: dict[int, Any] = {id(tensor): as_rows(tensor, kept) for tensor in tensors if tensor is not None}
    launch.run(schedule, rows[id(inputs[0])], *(rows.get(id(tensor)) for tensor in tensors[1:]), *arguments)
    for out in outputs:
        if out is not None and rows[id(out)].data_ptr() != out.data_ptr():
            out.copy_(rows[id(out)].view(out.shape))
