"""The ops `grouped_fp4_matmul` and `dequantize_fp4`: single stages, on the weights that a layer has packed."""

from dataclasses import dataclass
from typing import Any

import torch

from nibblemoe.kernels import cpu
from nibblemoe.kernels.spec import Packed, WeightSpec
from nibblemoe.ops.checks import (
    FLOATS,
    INDICES,
    check_activations,
    check_beside_weights,
    check_dtype,
    check_layout,
    check_shape,
    check_tensors,
)
from nibblemoe.ops.library import define, gpu_kernels


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A stack [E, N, K] in its device's layout. It shares a layer's memory, and is good until that layer changes."""

    _packed: Packed
    _spec: str

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a packed weight is in one device's layout, and cannot be pickled; save its layer instead")


def grouped_fp4_matmul(rows: torch.Tensor, weight: PackedWeight, offsets: torch.Tensor) -> torch.Tensor:
    """out[r] = weight[e] @ rows[r] + bias[e] for offsets[e] <= r < offsets[e + 1]: [M, K] and [E + 1] to [M, N].

    Rows are not rounded, whatever the layer's precision. Offsets, and rows of no expert, are as for `grouped_matmul`.
    """
    check_tensors(rows=rows, offsets=offsets)
    return _matmul_op(rows, offsets, *_checked(weight)[:3], weight._spec)


def dequantize_fp4(
    weight: PackedWeight, dtype: torch.dtype = torch.bfloat16, *, experts: slice | None = None
) -> torch.Tensor:
    """The weights [E, N, K], or those of some `experts` in a row: `Fp4Tensor.dequantize()`, rounded to `dtype`."""
    weights, factors = _checked(weight)[:2]
    if experts is not None:
        if not isinstance(experts, slice) or experts.step not in (None, 1):
            raise TypeError(f"experts must be a slice with no step, got {experts!r}")
        weights, factors = weights[experts], factors[experts]
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    return _dequantize_op(weights, factors, weight._spec, dtype)


def _checked(weight: object) -> Packed:
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"weight must be a layer's packed_gate_up, packed_down or packed_weight, got {type(weight).__name__}; "
            "Fp4GroupedLinear(stack).packed_weight packs an Fp4Tensor"
        )
    return weight._packed


def _check_matmul(rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, text: str) -> WeightSpec:
    spec = WeightSpec.from_text(text)
    check_shape("rows", rows, "M", spec.columns)
    check_shape("offsets", offsets, weights.shape[0] + 1)
    check_beside_weights(weights.device, rows=rows, offsets=offsets)
    check_layout(weights, spec.block_scaled)
    check_activations("rows", rows.dtype, rows.is_cuda)
    check_dtype("offsets", offsets, INDICES)
    if spec.block_scaled:
        raise ValueError("weight is packed for w4a4's block-scaled MMA alone; build its layer with portable=True")
    return spec


def _matmul(
    rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, factors: torch.Tensor, bias: torch.Tensor | None,
    text: str,
) -> torch.Tensor:  # fmt: skip
    spec, packed = _check_matmul(rows, offsets, weights, text), Packed(weights, factors, bias, factors)
    return (gpu_kernels("gemm.grouped") if rows.is_cuda else cpu).run_grouped(spec, rows, packed, offsets)


def _fake_matmul(rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    spec = _check_matmul(rows, offsets, weights, rest[-1])
    return rows.new_empty((rows.shape[0], spec.matrices * spec.rows))


def _allocate(weights: torch.Tensor, factors: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    spec = WeightSpec.from_text(text)
    check_layout(weights, spec.block_scaled)
    return weights.new_empty((weights.shape[0], spec.matrices * spec.rows, spec.columns), dtype=dtype)


def _dequantize(weights: torch.Tensor, factors: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    if len(out := _allocate(weights, factors, text, dtype)):
        kernels = gpu_kernels("quant.dequantize") if out.is_cuda else cpu
        kernels.dequantize(WeightSpec.from_text(text), Packed(weights, factors, None), out)
    return out


_matmul_op = define(
    "grouped_fp4_matmul(Tensor rows, Tensor offsets, Tensor weights, Tensor factors, Tensor? bias, str spec) -> Tensor",
    _matmul,
    _fake_matmul,
)
_dequantize_op = define(
    "dequantize_fp4(Tensor weights, Tensor factors, str spec, ScalarType dtype) -> Tensor", _dequantize, _allocate
)
