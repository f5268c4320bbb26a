"""All that the kernel needs to know about a GEMM and that no call changes. It is worked out once for each layer."""

import ctypes
import math
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.layouts.strips import stored_shape
from nibblemoe.kernels.spec import Geometry, LayerSpec, LinearSpec, Packed

_CURVES = {"sigmoid": jobs.SIGMOID, "erf": jobs.ERF, "relu2": jobs.RELU2, "situ": jobs.SITU, "capped": jobs.CAPPED}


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
        _stage(layer.up, first, by_block, weigh_inputs=on_input and not first, **_fields(layer.activation.curve)),
        _stage(layer.down, False, by_block, weigh_outputs=not on_input, combine=True),
    )


@lru_cache(maxsize=1024)
def linear_stage(layer: LinearSpec) -> Stage:
    return _stage(layer.geometry, weighs_first=False, by_block=True)


@lru_cache(maxsize=1024)
def grouped_stage(layer: LayerSpec) -> Stage:
    """Gate and up count as experts of their own."""
    geometry = replace(layer.up, experts=layer.experts * layer.up.matrices, gated=False)
    return _stage(geometry, weighs_first=False, by_block=not layer.batch_invariant)


@lru_cache(maxsize=1024)
def curve_record(curve: Curve) -> ctypes.Array:
    """A `jobs.Gemm` that says no more than how a gate is activated."""
    return jobs.pack(jobs.Gemm(2, 0, 0, 0, False, **_fields(curve)))


def _fields(curve: Curve) -> dict[str, Any]:
    fields = asdict(curve) | {"cubic": curve.cubic * curve.slope, "limit": curve.limit or math.inf}
    fields["activation"] = _CURVES[str(fields.pop("kind"))]
    return fields


def _stage(geometry: Geometry, weighs_first: bool, by_block: bool, **fields: Any) -> Stage:
    shape = stored_shape(geometry)
    numbers = torch.float32, shape[:2]
    buffers = (torch.uint8, shape), numbers, (torch.float32, (*shape[:2], geometry.rows)), numbers
    fixed = jobs.Gemm(geometry.matrices, geometry.rows, shape[3], shape[4], by_block, **fields)
    return Stage(geometry, jobs.pack(fixed), weighs_first, buffers)
