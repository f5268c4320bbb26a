"""All that the kernel needs to know about a GEMM and that no call changes. It is worked out once for each layer."""

import ctypes
import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.layouts.strips import stored_shape
from nibblemoe.kernels.spec import Geometry, LayerSpec, LinearSpec, Packed

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)


class Stage(NamedTuple):
    geometry: Geometry
    gemm: ctypes.Array  # a `jobs.Gemm`
    weighs_first: bool  # the routing weight multiplies the input before that is rounded
    buffers: tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # what each field of `Packed` must be

    def check(self, packed: Packed) -> None:
        for name, tensor, (dtype, shape) in zip(packed._fields, packed, self.buffers, strict=True):
            if tensor is not None and not (
                tensor.dtype == dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous()
            ):
                raise ValueError(
                    f"the layer's buffer {name!r} must be contiguous {dtype} {shape} on the CPU, got {tensor.dtype} "
                    f"{tuple(tensor.shape)} on {tensor.device}; change a layer only with .to() and load_state_dict"
                )


@lru_cache(maxsize=1024)
def expert_stages(layer: LayerSpec) -> tuple[Stage, Stage]:
    on_input, by_block = layer.weight_on_input, not layer.batch_invariant
    first = on_input and layer.precision == "w4a4"  # elsewhere, weighing the accumulators comes to the same
    return (
        _stage(layer.up, first, by_block, weigh_inputs=on_input and not first, **_activation_fields(layer.activation)),
        _stage(layer.down, False, by_block, weigh_outputs=not on_input, combine=True),
    )


@lru_cache(maxsize=1024)
def linear_stage(layer: LinearSpec) -> Stage:
    return _stage(layer.geometry, weighs_first=False, by_block=True)


def _stage(geometry: Geometry, weighs_first: bool, by_block: bool, **fields: Any) -> Stage:
    shape = stored_shape(geometry)
    numbers = torch.float32, shape[:2]
    buffers = (torch.uint8, shape), numbers, (torch.float32, (*shape[:2], geometry.rows)), numbers
    fixed = jobs.Gemm(geometry.matrices, geometry.rows, shape[3], shape[4], by_block, **fields)
    return Stage(geometry, jobs.pack(fixed), weighs_first, buffers)


def _activation_fields(activation: Activation) -> dict[str, Any]:
    fields: dict[str, dict[str, Any]] = {
        "silu": {"activation": jobs.SIGMOID},
        "swiglu_oai": {"activation": jobs.SIGMOID, "slope": activation.alpha, "up_offset": 1.0},
        "gelu_tanh": {"activation": jobs.SIGMOID, "slope": _GELU_SLOPE, "cubic": 0.044715 * _GELU_SLOPE},
        "gelu": {"activation": jobs.ERF},
        "relu2": {"activation": jobs.RELU2},
    }
    return fields[activation.name] | {"limit": activation.limit or math.inf}
